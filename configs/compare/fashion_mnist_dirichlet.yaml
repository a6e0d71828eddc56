# Every method and bound on Fashion-MNIST, with class shares that differ by client (α = 1).
extends: fashion_mnist.yaml
data: {split: Dirichlet, samples_per_client: 600}
trainer: {evaluate_every: 100}
settings:
  Dirichlet 30%:
  Dirichlet 50%: {data.noise.rate: 0.5}
