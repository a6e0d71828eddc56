# FedBeat on Fashion-MNIST, sized for a CPU: 10 clients of 1,000, 30% instance-dependent noise.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 1000
  noise:
    class_path: InstanceDependent
    init_args: {rate: 0.3}
network: SmallCNN
method:
  class_path: FedBeat
  init_args:
    warmup: {rounds: 6, epochs: 1, optimizer: Adam, lr: 0.001}
    estimate: {rounds: 6, epochs: 1, optimizer: Adam, lr: 0.001}
    correct: {rounds: 20, epochs: 1, optimizer: Adam, lr: 0.001, schedule: cosine}
