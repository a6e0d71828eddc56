# LEAF's baseline on Sentiment140: FedAvg with one client per user. See median_client_accuracy.
data:
  source: training.1600000.processed.noemoticon.csv
  split:
    class_path: ByField
    init_args: {field: user, min_samples: 3}
  client_test_share: 0.2
  holdout: 0
  text:
    vocabulary_size: 16384
    max_tokens: 40
network:
  class_path: TextBag
  init_args: {embedding_size: null, pairs: 0}
method:
  class_path: FedAvg
  init_args:
    train:
      rounds: 600
      participation: 0.01
      epochs: 1
      batch_size: 10
      optimizer: SGD
      lr: 3.0
      momentum: 0
      schedule: cosine
trainer:
  evaluate_every: 50
