# Every method on noise that follows the sample, with the optimisers of joint/fashion_mnist and by_client.
config: fashion_mnist_idn30
data.noise: {class_path: Confusable, init_args: {rate: 0.3}}
trainer: {evaluate_every: 100}
methods:
  Auto: {method: Auto}
  FedAvg, chosen round:
    method: FedAvg
    method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}
    method.keep_best: true
  SCE: {method: SCE, method.train.lr: 0.003}
  FedBeat: {method: FedBeat}
  GCE: {method: GCE}
  FedNoRo: {method: FedNoRo, method.warmup: *sgd, method.train: *sgd}
  FedELC: {method: FedELC, method.warmup.lr: 0.003, method.train.lr: 0.003}
  FedCorr: {method: FedCorr}
