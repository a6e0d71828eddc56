# The same methods on CIFAR-10 at 50% instance-dependent noise, with the small CNN from scratch.
extends: fashion_mnist.yaml
config: cifar10_idn30
settings:
  IID 50%: {data.noise.rate: 0.5}
