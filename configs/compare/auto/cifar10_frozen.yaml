# Auto on the frozen CIFAR-10 of compare/joint, where it fits its linear model.
data:
  source: cifar10
  samples_per_client: 1000
  encoder: timm/resnet18.a1_in1k
  image_size: 64
trainer: {evaluate_every: 100}
methods: [Auto]
settings:
  IID 50%: {data.noise: {class_path: InstanceDependent, init_args: {rate: 0.5}}}
  Worse label: {data.noise: {class_path: Given, init_args: {path: CIFAR-10_human.pt}}}
