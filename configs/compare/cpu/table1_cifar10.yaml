# Table 1 of the FedBeat paper, sized for a CPU: the small CNN, and 10 clients of 1,000.
config: cifar10_idn30
trainer: {evaluate_every: 2}
methods:
  FedAvg: {method: FedAvg}
  FedProx: {method: FedProx}
  GCE: {method: GCE}
  BLTM: {method: BLTM, trainer.evaluate_every: 10}
  FedCorr: {method: FedCorr}
  FedBeat:
settings:
  IID 30%:
  IID 50%: {data.noise.rate: 0.5}
  non-IID 30%: &skewed {data.split: Dirichlet, data.samples_per_client: 600}
  non-IID 50%: {<<: *skewed, data.noise.rate: 0.5}
seeds: [1, 2, 3]
