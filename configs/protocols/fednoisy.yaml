# FedNoisy's localized symmetric noise on its Dirichlet split, sized for a CPU.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 1000
  split:
    class_path: DirichletByClass
    init_args: {alpha: 0.1}
  noise:
    class_path: ClientRates
    init_args: {kind: symmetric, min_rate: 0.3, max_rate: 0.5, own_classes: true}
network: SmallCNN
method:
  class_path: FedAvg
