# Table 5 of the FedBeat paper, sized for a CPU.
extends: ../paper/table5_threshold.yaml
config: cifar10_idn30
trainer: {evaluate_every: 2}
