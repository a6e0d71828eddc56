# Secure sums round to fixed point. Does that change the accuracy?
data: {source: digits, noise: {class_path: InstanceDependent, init_args: {rate: 0.3}}}
trainer: {evaluate_every: 100}
method: JointTransition
methods:
  Open:
  Secure: {trainer.privacy.secure: true}
