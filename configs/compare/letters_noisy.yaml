# FedMD's correction on letters, where half of the clients have 40% wrong labels, and where none has.
config: fedmd_letters
method.with_control: false
method.with_pooled: false
methods:
  FedMD: {method.correct: true}
  FedMD, uncorrected:
settings:
  True labels:
  Noisy:
    data.noise: {class_path: Symmetric, init_args: {rate: 0.4, clients: [0, 2, 4, 6, 8]}}
