# Every method and bound on Fashion-MNIST. Each method has the optimiser that did best for it in
# fashion_mnist_tuning.yaml. The bounds are not tuned.
config: fashion_mnist_idn30
trainer: {evaluate_every: 4}
methods:
  FedAvg: {method: FedAvg, method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  FedProx: {method: FedProx, method.train: *sgd}
  GCE: {method: GCE}
  SCE: {method: SCE, method.train.lr: 0.003}
  FedCorr: {method: FedCorr}
  BLTM:
    method: BLTM
    method.warmup: *sgd
    method.estimate: *sgd
    method.correct: {<<: *sgd, lr: 0.003}
    trainer.evaluate_every: 100
  FedBeat, τ = 0.65: {method.threshold: 0.65}
  FedBeat:
  Local: {method: Local, trainer.evaluate_every: 100}
  Pooled: {method: Pooled}
  TrueLabels: {method: TrueLabels}
  Oracle: {method: Oracle}
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
