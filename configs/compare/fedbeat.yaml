# FedBeat with the paper's threshold and with none, with cycles, and with one T for all samples.
config: fashion_mnist_idn30
trainer: {evaluate_every: 100}
methods:
  τ = 0.65: {method.threshold: 0.65}
  FedBeat:
  3 cycles: {method.cycles: 3}
  3 cycles, one T:
    method.cycles: 3
    method.head: {class_path: LowRankHead, init_args: {rank: 0}}
    method.estimate: {rounds: 3, lr: 0.05}
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
figures: [test_accuracy, extract/extracted, pseudo_label_accuracy, transition_error]
