# FedBeat where networks memorise: a wider CNN, few samples, 60 epochs and no early stop.
config: fashion_mnist_idn50
network: {class_path: SmallCNN, init_args: {channels: [24, 48], hidden: 256}}
data: {samples_per_client: 300, holdout: 0}
trainer: {evaluate_every: 100}
methods:
  FedAvg: {method: FedAvg, method.train: {rounds: 30, epochs: 2}}
  τ = 0.65, long warm-up:
    method.threshold: 0.65
    method.warmup: {rounds: 20, epochs: 2}
    method.estimate: {rounds: 10}
    method.correct: {rounds: 10, epochs: 2}
  τ = 0.65: &short
    method.threshold: 0.65
    method.warmup: {rounds: 5, epochs: 2}
    method.estimate: {rounds: 10}
    method.correct: {rounds: 25, epochs: 2}
  τ = 0.65, mean only: {<<: *short, method.mean_only: true}
  FedBeat: {<<: *short, method.threshold: null}
  FedBeat, one T:
    <<: *short
    method.threshold: null
    method.head: {class_path: LowRankHead, init_args: {rank: 0}}
    method.estimate: {rounds: 3, lr: 0.05}
figures: [test_accuracy, warmup/test_accuracy, extracted, pseudo_label_accuracy, transition_error]
