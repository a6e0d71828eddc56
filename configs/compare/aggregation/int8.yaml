# What int8 costs where half of the labels are wrong.
config: fashion_mnist_idn50
method: JointTransition
trainer: {evaluate_every: 100}
methods:
  JointTransition:
  JointTransition, int8: {trainer.compress: int8}
figures: [test_accuracy, bytes_up]
