# The same methods on CIFAR-10 through a frozen ResNet-18, with synthetic and with human noise.
extends: fashion_mnist.yaml
config: cifar10_idn30
network: MLP
data: {encoder: timm/resnet18.a1_in1k, image_size: 64}
settings:
  IID 50%: {data.noise.rate: 0.5}
  Worse label: {data.noise: {class_path: Given, init_args: {path: CIFAR-10_human.pt}}}
