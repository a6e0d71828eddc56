# FedAvg on the data of `demo`, with as many rounds as FedBeat gives its classifier.
data:
  source: digits
  clients: 5
  noise:
    class_path: InstanceDependent
    init_args: {rate: 0.3}
method:
  class_path: FedAvg
  init_args:
    train: {rounds: 26, epochs: 2}
