# The small CNN under differential privacy, on all of Fashion-MNIST at ten clients.
data: {source: fashion_mnist}
trainer: {evaluate_every: 100, privacy: {secure: true, epsilon: 3}}
methods: [FedAvg]
