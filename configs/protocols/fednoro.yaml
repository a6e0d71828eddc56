# FedNoRo's split and noise, sized for a CPU: at 40% of the clients, 50 to 70% of the labels follow a
# classifier's doubts.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 1000
  split:
    class_path: DirichletByClass
    init_args: {alpha: 2, class_chance: 0.9, skip_full: false}
  noise:
    class_path: ClientRates
    init_args: {kind: predicted, noisy_share: 0.4, min_rate: 0.5, max_rate: 0.7}
network: SmallCNN
method:
  class_path: FedNoRo
