# Three optimiser settings for FedNoRo on its own kind of noise, judged by 3,500 held-out noisy labels
# on a seed of their own. Clients train on as many samples as in by_client.yaml.
config: protocols/fednoro
data: {samples_per_client: 1250, holdout: 0.28, test_samples: 1}  # Nothing is chosen on test data.
trainer: {evaluate_every: 100}
methods:
  Adam 0.001: {method.warmup: &slow {optimizer: Adam, lr: 0.001}, method.train: *slow}
  Adam 0.003: {method.warmup: &fast {optimizer: Adam, lr: 0.003}, method.train: *fast}
  SGD 0.03: {method.warmup: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}, method.train: *sgd}
seeds: [100]
figures: [holdout_agreement, warmup/noisy_clients]
