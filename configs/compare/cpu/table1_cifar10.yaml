# Table 1 of the FedBeat paper, sized for a CPU: the small CNN, and 10 clients of 1,000. SCE is
# added. Each method has the optimiser that did best for it in fashion_mnist_tuning.yaml.
config: cifar10_idn30
trainer: {evaluate_every: 100}
methods:
  FedAvg, chosen round:
    method: FedAvg
    method.train: {<<: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}, epochs: 1}
    method.keep_best: true
  FedProx: {method: FedProx, method.train: {<<: *sgd, epochs: 1}}
  GCE: {method: GCE, method.train.epochs: 1}
  SCE: {method: SCE, method.train: {lr: 0.003, epochs: 1}}
  BLTM: {method: BLTM, method.warmup: *sgd, method.estimate: *sgd, method.correct: {<<: *sgd, lr: 0.003}}
  FedCorr: {method: FedCorr, method.identify.epochs: 1, method.finetune.epochs: 1, method.train.epochs: 1}
  FedBeat, τ = 0.65: {method.threshold: 0.65}
  FedBeat:
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
  non-IID 30%: &skewed {data.split: Dirichlet, data.samples_per_client: 600}
  non-IID 50%: {<<: *skewed, data.noise.rate: 0.5}
seeds: [1, 2, 3]
