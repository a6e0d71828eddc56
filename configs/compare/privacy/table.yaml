# The default on a table, against ε. Give --data.source, --data.test, --data.classes and, if it has
# such columns, --data.categorical. Rows without a column `client` are shared among five.
data: {source: table.csv, clients: 5}
trainer: {evaluate_every: 100}
methods:
  Own noise:
  Shared noise: {trainer.privacy.secure: true}
method: Auto
grid:
  trainer.privacy.epsilon: [0.5, 1, 2, 4, 8]
figures: [auroc, test_accuracy]
