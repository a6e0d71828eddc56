# JointTransition beside the baselines on Fashion-MNIST, under seven kinds of noise.
config: fashion_mnist_idn30
trainer: {evaluate_every: 100}
methods:
  FedAvg, chosen round:
    method: FedAvg
    method.train: {optimizer: SGD, lr: 0.03, momentum: 0.5}
    method.keep_best: true
  GCE: {method: GCE}
  SCE: {method: SCE, method.train.lr: 0.003}
  FedCorr: {method: FedCorr}
  FedBeat, τ = 0.65: {method: FedBeat, method.threshold: 0.65}
  FedBeat: {method: FedBeat}
  JointTransition: {method: JointTransition}
  TrueLabels: {method: TrueLabels}
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
  Dirichlet 40%: {data.noise.rate: 0.4, data.split: Dirichlet}
  Pair flip 40%: {data.noise: {class_path: PairFlip, init_args: {rate: 0.4}}}
  By client: {data.noise: ByClient}
  Long tail 30%: {data.split: LongTail}
  Clean: {data.noise: {class_path: Symmetric, init_args: {rate: 0}}}
