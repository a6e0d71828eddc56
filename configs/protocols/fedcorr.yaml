# FedCorr's non-IID split and noise, sized for a CPU: p = 0.7, α = 10, ρ = 0.6 and τ = 0.5.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 1000
  split:
    class_path: DirichletByClass
    init_args: {alpha: 10, class_chance: 0.7, skip_full: false}
  noise:
    class_path: ByClient
    init_args: {noisy_share: 0.6, floor: 0.5}
network: SmallCNN
method:
  class_path: FedCorr
