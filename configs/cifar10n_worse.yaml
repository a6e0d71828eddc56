# FedBeat on CIFAR-10N's worst human labels (40% wrong), sized for a CPU.
# CIFAR-10_human.pt comes from the CIFAR-10N authors: github.com/UCSC-REAL/cifar-10-100n.
data:
  source: cifar10
  clients: 10
  samples_per_client: 1000
  noise:
    class_path: Given
    init_args: {path: CIFAR-10_human.pt, key: worse_label}
network: SmallCNN
method:
  class_path: FedBeat
  init_args:
    warmup: {rounds: 6, epochs: 1, optimizer: Adam, lr: 0.001}
    estimate: {rounds: 6, epochs: 1, optimizer: Adam, lr: 0.001}
    correct: {rounds: 20, epochs: 1, optimizer: Adam, lr: 0.001, schedule: cosine}
