# The FedBeat paper's table 4: pseudo-labels from the ensemble, against those from the mean network.
config: paper/cifar10_iid_idn30
trainer: {evaluate_every: 5}
methods:
  ensemble:
  mean only: {method.mean_only: true}
grid:
  data.noise.rate: [0.3, 0.5]
seeds: [1, 2, 3]
figures: [test_accuracy, pseudo_label_accuracy, extracted]
