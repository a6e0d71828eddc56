# The FedBeat paper's table 2: SVHN with ResNet-18. For GPUs.
extends: table1_cifar10.yaml
config: paper/svhn_iid_idn30
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
  non-IID 30%: &skewed {data.split: Dirichlet, data.samples_per_client: 2330}
  non-IID 50%: {<<: *skewed, data.noise.rate: 0.5}
