# The FedBeat paper's table 1: CIFAR-10 with ResNet-34, and GCE, which it leaves out. For GPUs.
# The paper gives no schedule for its baselines. Each gets the 80 epochs of FedBeat's classifier.
config: paper/cifar10_iid_idn30
trainer: {evaluate_every: 5}
methods:
  FedAvg:
    method: FedAvg
    method.train: &train {<<: &sgd {optimizer: SGD, lr: 0.01, schedule: constant}, rounds: 40, epochs: 2}
  FedProx: {method: FedProx, method.train: *train}
  GCE: {method: GCE, method.train: *train}
  BLTM:
    method: BLTM
    method.warmup: {<<: *sgd, rounds: 5, epochs: 2}
    method.estimate: {<<: *sgd, rounds: 5, epochs: 10}
    method.correct: {rounds: 10, epochs: 2, optimizer: Adam, lr: 0.0005, weight_decay: 0.0005}
  FedCorr:
    method: FedCorr
    method.identify: &fedcorr {rounds: 5, epochs: 2, optimizer: SGD, lr: 0.03, momentum: 0.5}
    method.finetune: {<<: *fedcorr, rounds: 17}
    method.train: {<<: *fedcorr, rounds: 18}
  FedBeat:
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
  non-IID 30%: &skewed {data.split: Dirichlet, data.samples_per_client: 3000}
  non-IID 50%: {<<: *skewed, data.noise.rate: 0.5}
seeds: [1, 2, 3]
