# Wrong labels and privacy together: 20,000 images through a frozen ResNet-18, at ten clients.
data:
  source: cifar10
  classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  samples_per_client: 2000
  encoder: timm/resnet18.a1_in1k
  image_size: 64
  noise: {class_path: InstanceDependent, init_args: {rate: 0.4}}
trainer: {evaluate_every: 100}
methods:
  Auto, open: {method: Auto}
  Auto: {method: Auto, trainer.privacy: &both {secure: true, epsilon: 3}}
  Auto, no correction: {method: Auto, method.correct: false, trainer.privacy: *both}
  FedAvg: {method: FedAvg, trainer.privacy: *both}
