# FedMD on Sentiment140 as we recommend it: negations kept, word pairs, and a full digest.
data:
  source: training.1600000.processed.noemoticon.csv
  clients: 10
  test_share: 0.1
  public_share: 0.2
  holdout: 0
  text:
    stem: true
    max_tokens: 60
method:
  class_path: FedMD
  init_args:
    participants:
      - network: {class_path: TextBag, init_args: {embedding_size: 4, pairs: 262144}}
      - network: {class_path: TextBag, init_args: {embedding_size: 2, pairs: 524288}}
      - network: {class_path: TextBag, init_args: {embedding_size: 3, pairs: 262144, dropout: 0.4}}
    public: {rounds: 1, epochs: 2, batch_size: 256, lr: 0.005}
    private: {rounds: 1, epochs: 1, batch_size: 256, lr: 0.003}
    collaborate: {rounds: 3, epochs: 1, batch_size: 256, lr: 0.002}
    digest: {batch_size: 256, lr: 0.002}
    alignment: 12000
    revisit_first: true
    pooled: {rounds: 1, epochs: 1, batch_size: 256, lr: 0.003}
    with_control: true
trainer:
  evaluate_every: 10
