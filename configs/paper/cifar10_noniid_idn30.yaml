# The FedBeat paper's CIFAR-10 setting: non-IID, 30% noise. It needs a GPU.
# The paper gives no local epochs for estimate and correct: we take one. The optimisers, the batch
# size, alpha and the cut-off of the flip rate are those of the authors' code.
data:
  source: cifar10
  clients: 10
  samples_per_client: 3000
  split:
    class_path: Dirichlet
    init_args: {alpha: 1.0}
  holdout: 0
  noise:
    class_path: InstanceDependent
    init_args: {rate: 0.3, max_rate: 0.6}
network: ResNet34
method:
  class_path: FedBeat
  init_args:
    warmup: {rounds: 15, epochs: 2, batch_size: 32, optimizer: SGD, lr: 0.01, momentum: 0.9}
    ensemble: 10
    threshold: 0.65
    estimate: {rounds: 85, epochs: 1, batch_size: 32, optimizer: SGD, lr: 0.01, momentum: 0.9}
    keep_best_estimator: false
    correct:
      rounds: 50
      epochs: 1
      batch_size: 32
      optimizer: Adam
      lr: 0.0005
      weight_decay: 0.0005
      schedule: constant
