# Three optimiser settings for FedNoRo and FedELC, each on its own kind of noise, judged by 3,500
# held-out noisy labels on a seed of their own. Clients train on as many samples as in by_client.yaml.
trainer: {evaluate_every: 100}
methods:
  FedNoRo, Adam 0.001: {config: protocols/fednoro}
  FedNoRo, Adam 0.003: {config: protocols/fednoro, method.warmup.lr: 0.003, method.train.lr: 0.003}
  FedNoRo, SGD 0.03:
    config: protocols/fednoro
    method.warmup: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}
    method.train: *sgd
  FedELC, Adam 0.001: {config: protocols/fedelc}
  FedELC, Adam 0.003: {config: protocols/fedelc, method.warmup.lr: 0.003, method.train.lr: 0.003}
  FedELC, SGD 0.03: {config: protocols/fedelc, method.warmup: *sgd, method.train: *sgd}
settings:
  Held out: {data.samples_per_client: 1250, data.holdout: 0.28, data.test_samples: 1}
seeds: [100]
figures: [holdout_agreement, warmup/noisy_clients]
