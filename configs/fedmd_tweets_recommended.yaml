# FedMD on Sentiment140 as we recommend it: negations kept, word pairs, and a full digest.
# Private steps take each client's class shares out.
# Adam's large eps holds back the weights of rare words, which would otherwise be memorised.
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
      - network: {class_path: TextBag, init_args: {embedding_size: null, pairs: 262144}}
      - network: {class_path: TextBag, init_args: {embedding_size: null, pairs: 524288}}
      - network: {class_path: TextBag, init_args: {embedding_size: null, pairs: 393216}}
    public: &steps
      rounds: 1
      epochs: 2
      batch_size: 512
      lr: 0.05
      optimizer_args: {eps: 1.0e-4}
    private: {<<: *steps, epochs: 1}
    collaborate: {<<: *steps, rounds: 2, epochs: 1}
    digest: {<<: *steps, epochs: 1}
    alignment: 1.0
    criterion: kl
    loss: LogitAdjustedCrossEntropy
    revisit_first: true
    pooled: {<<: *steps, epochs: 2}
    with_control: true
    with_pooled: true
