# CIFAR-10 at 30% instance-dependent noise, with the optimisers chosen on Fashion-MNIST.
config: cifar10_idn30
trainer: {evaluate_every: 10}
methods:
  FedAvg: {method: FedAvg, method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  FedAvg, chosen round: {method: FedAvg, method.train: *sgd, method.keep_best: true}
  GCE: {method: GCE}
  FedCorr: {method: FedCorr}
  FedBeat, T = I: {method.identity: true, method.threshold: 0.65}
  FedBeat, τ = 0.65: {method.threshold: 0.65}
  FedBeat:
