# Table 3 of the FedBeat paper, sized for a CPU.
extends: table1_cifar10.yaml
data: {split: Dirichlet, samples_per_client: 600}
settings:
  α = 0.5: {data.split.alpha: 0.5}
  α = 1: {data.split.alpha: 1.0}
  α = 5: {data.split.alpha: 5.0}
