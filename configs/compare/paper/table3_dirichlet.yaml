# The FedBeat paper's table 3: CIFAR-10 at 30% noise, as the clients' class shares drift apart.
extends: table1_cifar10.yaml
config: paper/cifar10_noniid_idn30
settings:
  α = 0.5: {data.split.alpha: 0.5}
  α = 1: {data.split.alpha: 1.0}
  α = 5: {data.split.alpha: 5.0}
