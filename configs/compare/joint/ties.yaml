# What `balance` is for: noise so high that a class's own label ties with another. Ten seeds.
extends: fashion_mnist.yaml
network: MLP
methods:
  JointTransition: {method: JointTransition}
  No balance: {method: JointTransition, method.tilt: 0}
settings:
  IID 50%: {data.noise.rate: 0.5}
  IID 55%: {data.noise.rate: 0.55}
  Pair flip 50%: {data.noise: {class_path: PairFlip, init_args: {rate: 0.5}}}
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
