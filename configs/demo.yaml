# FedBeat on scikit-learn's digits with 30% instance-dependent noise. No download.
data:
  source: digits
  clients: 5
  noise:
    class_path: InstanceDependent
    init_args: {rate: 0.3}
method:
  class_path: FedBeat
  init_args:
    warmup: {rounds: 6, epochs: 2}
    estimate: {rounds: 10, epochs: 2}
    correct: {rounds: 20, epochs: 2}
