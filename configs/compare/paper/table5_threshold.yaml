# The FedBeat paper's table 5: the threshold. Its text names 0.65; the other values are ours.
extends: table4_ensemble.yaml
methods:
  τ = 0.35: {method.threshold: 0.35}
  τ = 0.5: {method.threshold: 0.5}
  τ = 0.65: {method.threshold: 0.65}
  τ = 0.8: {method.threshold: 0.8}
