# Table 2 of the FedBeat paper, sized for a CPU.
extends: table1_cifar10.yaml
data: {source: svhn, split: BalancedIID}
