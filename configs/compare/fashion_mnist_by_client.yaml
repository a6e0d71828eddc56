# FedCorr on the noise that it was made for: some clients are clean, the others very noisy.
data: {source: fashion_mnist, clients: 10, samples_per_client: 600, noise: ByClient}
network: SmallCNN
trainer: {evaluate_every: 100}
methods:
  FedAvg: {method: FedAvg, method.train: {optimizer: SGD, lr: 0.03, momentum: 0.5}}
  FedCorr: {method: FedCorr}
figures: [test_accuracy, identify/noisy_clients, identify/relabelled_accuracy]
