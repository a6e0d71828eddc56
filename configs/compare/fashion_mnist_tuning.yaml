# Three optimiser settings for each method, judged by held-out noisy labels on a seed of their own.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 600
  test_samples: 1  # Nothing is chosen on test data.
  noise: {class_path: InstanceDependent, init_args: {rate: 0.4}}
network: SmallCNN
methods:
  FedAvg, Adam 0.001: {method: FedAvg, method.train: &slow {optimizer: Adam, lr: 0.001}}
  FedAvg, Adam 0.003: {method: FedAvg, method.train: &fast {optimizer: Adam, lr: 0.003}}
  FedAvg, SGD 0.03: {method: FedAvg, method.train: &sgd {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  FedProx, Adam 0.001: {method: FedProx, method.train: *slow}
  FedProx, Adam 0.003: {method: FedProx, method.train: *fast}
  FedProx, SGD 0.03: {method: FedProx, method.train: *sgd}
  GCE, Adam 0.001: {method: GCE, method.train: *slow}
  GCE, Adam 0.003: {method: GCE, method.train: *fast}
  GCE, SGD 0.03: {method: GCE, method.train: *sgd}
  SCE, Adam 0.001: {method: SCE, method.train: *slow}
  SCE, Adam 0.003: {method: SCE, method.train: *fast}
  SCE, SGD 0.03: {method: SCE, method.train: *sgd}
  FedCorr, Adam 0.001:
    method: FedCorr
    method.identify: *slow
    method.finetune: *slow
    method.train: *slow
  FedCorr, Adam 0.003:
    method: FedCorr
    method.identify: *fast
    method.finetune: *fast
    method.train: *fast
  FedCorr, SGD 0.03:
    method: FedCorr
    method.identify: *sgd
    method.finetune: *sgd
    method.train: *sgd
  FedBeat, Adam 0.001:
    method: FedBeat
    method.warmup: *slow
    method.estimate: *slow
    method.correct: *slow
  FedBeat, Adam 0.003:
    method: FedBeat
    method.warmup: *fast
    method.estimate: *fast
    method.correct: *fast
  FedBeat, SGD 0.03:
    method: FedBeat
    method.warmup: *sgd
    method.estimate: *sgd
    method.correct: *sgd
  BLTM, Adam 0.001:
    method: BLTM
    method.warmup: *slow
    method.estimate: *slow
    method.correct: *slow
    method.correct.lr: 0.0001
  BLTM, Adam 0.003:
    method: BLTM
    method.warmup: *fast
    method.estimate: *fast
    method.correct: *fast
    method.correct.lr: 0.0003
  BLTM, SGD 0.03:
    method: BLTM
    method.warmup: *sgd
    method.estimate: *sgd
    method.correct: *sgd
    method.correct.lr: 0.003
seeds: [100]
figures: [holdout_agreement]
