# CIFAR-10N's worst human labels, with the optimisers chosen on Fashion-MNIST.
config: cifar10n_worse
trainer: {evaluate_every: 10}
methods:
  FedAvg: {method: FedAvg, method.train: {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  GCE: {method: GCE}
  FedCorr: {method: FedCorr}
  FedBeat, τ = 0.65: {method.threshold: 0.65}
  FedBeat:
