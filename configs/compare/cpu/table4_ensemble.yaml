# Table 4 of the FedBeat paper, sized for a CPU.
extends: ../paper/table4_ensemble.yaml
config: cifar10_idn30
trainer: {evaluate_every: 2}
