# Two optimisers for FedNoRo on its own kind of noise, judged by 1,600 held-out noisy labels on a seed
# of their own. Clients train on as many samples as in fashion_mnist_tuning.yaml.
config: protocols/fednoro
data: {samples_per_client: 700, holdout: 0.23, test_samples: 1}  # Nothing is chosen on test data.
trainer: {evaluate_every: 100}
methods:
  Adam 0.003: {method.warmup: &adam {optimizer: Adam, lr: 0.003}, method.train: *adam}
  SGD 0.03: {method.warmup: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}, method.train: *sgd}
seeds: [100]
figures: [holdout_agreement, warmup/noisy_clients]
