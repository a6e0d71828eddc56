# The default beside FedNoRo and FedELC, on the splits and the noise of their papers. Each baseline has
# the optimiser that did best for it in fashion_mnist_tuning, fednoro_tuning or fedelc_tuning.
data: {source: fashion_mnist, clients: 10, samples_per_client: 1000}
network: SmallCNN
trainer: {evaluate_every: 100}
methods:
  FedAvg, chosen round:
    method: FedAvg
    method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}
    method.keep_best: true
  FedNoRo: {method: FedNoRo, method.warmup: *sgd, method.train: *sgd}
  FedELC: {method: FedELC, method.warmup.lr: 0.003, method.train.lr: 0.003}
  Auto: {method: Auto}
settings:
  FedNoRo's noise:
    data.split:
      class_path: DirichletByClass
      init_args: {alpha: 2, class_chance: 0.9, skip_full: false}
    data.noise:
      class_path: ClientRates
      init_args: {kind: predicted, noisy_share: 0.4, min_rate: 0.5, max_rate: 0.7}
  FedELC's noise:
    data.split: {class_path: DirichletByClass, init_args: {alpha: 1, min_samples: 100}}
    data.noise:
      class_path: ClientRates
      init_args: {kind: mixed, min_rate: 0, max_rate: 0.4, evenly: true}
