# JointTransition without each of its parts, on Fashion-MNIST.
extends: fashion_mnist.yaml
methods:
  JointTransition: {method: JointTransition}
  No balance: {method: JointTransition, method.tilt: 0}
  No term by client: {method: JointTransition, method.by_client: false}
  No caution: {method: JointTransition, method.caution: 0}
  No annealing: {method: JointTransition, method.annealing: 0}
settings:
  IID 50%: {data.noise.rate: 0.5}
  By client: {data.noise: ByClient}
