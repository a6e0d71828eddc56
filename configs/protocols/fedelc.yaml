# FedELC's split and mixed noise, sized for a CPU: half of the clients have symmetric noise and half
# pair flips, at rates that rise from 0 towards 40%.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 1000
  split:
    class_path: DirichletByClass
    init_args: {alpha: 1, min_samples: 100}
  noise:
    class_path: ClientRates
    init_args: {kind: mixed, min_rate: 0, max_rate: 0.4, evenly: true}
network: SmallCNN
method:
  class_path: FedELC
