# FedMD on letters, by phase, beside its control and the pooled bound.
config: fedmd_letters
methods:
  FedMD:
  Twice the rounds: {method.collaborate.rounds: 16, method.with_control: false}
seeds: [1, 2, 3]
figures:
  - private/test_accuracy
  - collaborate/test_accuracy
  - control/test_accuracy
  - pooled/test_accuracy
