# What FedBeat's gain comes from: two controls, the ensemble against the mean, and the threshold.
config: fashion_mnist_idn30
trainer: {evaluate_every: 4}
methods:
  FedAvg: {method: FedAvg, method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  FedAvg, chosen round: {method: FedAvg, method.train: *sgd, method.keep_best: true}
  FedBeat, T = I: {method.identity: true, method.threshold: 0.65}
  FedBeat, τ = 0.65: {method.threshold: 0.65}
  FedBeat:
  FedBeat, mean only: {method.mean_only: true, method.threshold: 0.65}
  FedBeat, threshold 0.5: {method.threshold: 0.5}
  FedBeat, threshold 0.8: {method.threshold: 0.8}
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
figures: [test_accuracy, extract/extracted, extract/pseudo_label_accuracy, estimate/transition_error]
