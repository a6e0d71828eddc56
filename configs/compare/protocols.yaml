# The field's splits and kinds of noise by client, on Fashion-MNIST at a size for a CPU.
data: {source: fashion_mnist, clients: 10, samples_per_client: 1000}
network: SmallCNN
trainer: {evaluate_every: 100}
methods: [FedAvg, Auto]
settings:
  Dirichlet by class, no noise: {data.split: DirichletByClass, data.split.alpha: 0.1}
  FedCorr, IID: {data.noise: ByClient}
  FedCorr, non-IID:
    data.noise: ByClient
    data.split:
      class_path: DirichletByClass
      init_args: {alpha: 10, class_chance: 0.7, skip_full: false}
  FedNoisy, globalized symmetric:
    data.split: &fednoisy {class_path: DirichletByClass, init_args: {alpha: 0.1}}
    data.noise: {class_path: Symmetric, init_args: {rate: 0.4}}
  FedNoisy, globalized asymmetric:
    data.split: *fednoisy
    data.noise: {class_path: PairFlip, init_args: {rate: 0.4}}
  FedNoisy, localized symmetric:
    data.split: *fednoisy
    data.noise: {class_path: ClientRates, init_args: {own_classes: true}}
  FedNoisy, localized asymmetric:
    data.split: *fednoisy
    data.noise: {class_path: ClientRates, init_args: {kind: pair, own_classes: true}}
  FedELC, symmetric: &fedelc
    data.split: {class_path: DirichletByClass, init_args: {alpha: 1, min_samples: 100}}
    data.noise: {class_path: ClientRates, init_args: {min_rate: 0, max_rate: 0.4, evenly: true}}
  FedELC, asymmetric: {<<: *fedelc, data.noise.kind: pair}
  FedELC, mixed: {<<: *fedelc, data.noise.kind: mixed}
  FedNoRo:
    data.split:
      class_path: DirichletByClass
      init_args: {alpha: 2, class_chance: 0.9, skip_full: false}
    data.noise:
      class_path: ClientRates
      init_args: {kind: predicted, noisy_share: 0.4, min_rate: 0.5, max_rate: 0.7}
