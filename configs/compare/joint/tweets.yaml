# The same methods on Sentiment140, with 30% of the labels flipped.
extends: fashion_mnist.yaml
network: TextBag
data: {source: training.1600000.processed.noemoticon.csv, split: IID, test_share: 0.2}
settings:
  Flipped 30%: {data.noise: {class_path: Symmetric, init_args: {rate: 0.3}}}
