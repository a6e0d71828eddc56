# FedBeat beside FedAvg on scikit-learn's digits with 30% instance-dependent noise. No download.
config: demo
methods:
  FedAvg:
    method: FedAvg
    method.train: {rounds: 26, epochs: 2}
  FedBeat:
seeds: [1, 2]
