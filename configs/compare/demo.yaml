# JointTransition, FedBeat and FedAvg on scikit-learn's digits with 30% instance-dependent noise.
config: demo
methods:
  FedAvg:
    method: FedAvg
    method.train: {rounds: 26, epochs: 2}
  FedBeat:
  JointTransition:
    method: JointTransition
    method.warmup.epochs: 2
    method.joint.epochs: 2
seeds: [1, 2]
