# Auto on the tweets of compare/joint, where it fits its linear model.
data:
  source: training.1600000.processed.noemoticon.csv
  samples_per_client: 1000
  split: IID
  test_share: 0.2
  noise: {class_path: Symmetric, init_args: {rate: 0.3}}
trainer: {evaluate_every: 100}
methods: [Auto]
