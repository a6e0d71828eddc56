# PFLlib's benchmark of FedAvg on Fashion-MNIST at Dirichlet 0.1, where it reports 85.85 ± 0.19 as the
# best of 2,000 rounds. The score is on all clients' own test parts together.
# The clients are PFLlib's own. Unlike there, the tested quarter, the first weights and the order of
# batches follow the run's seed, and a last short batch is kept.
data:
  source: fashion_mnist_merged
  clients: 20
  split:
    class_path: DirichletByClass
    init_args: {alpha: 0.1, min_samples: 40, seed: 1}
  client_test_share: 0.25
  holdout: 0
network:
  class_path: FedAvgCNN
  # Fashion-MNIST's mean and deviation when pixels go from -1 to 1, as PFLlib scales them.
  init_args: {input_mean: -0.428, input_deviation: 0.706}
method:
  class_path: FedAvg
  init_args:
    train:
      rounds: 2000
      epochs: 1
      batch_size: 10
      optimizer: SGD
      lr: 0.005
      momentum: 0
      schedule: constant
