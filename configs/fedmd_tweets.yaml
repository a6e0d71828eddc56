# FedMD on Sentiment140 as in Tsankova and Momcheva: five architectures, without and with GloVe.
# The paper's text names four of them. The bidirectional LSTM, all widths and all rates are ours.
data:
  source: training.1600000.processed.noemoticon.csv
  clients: 10
  test_share: 0.1
  public_share: 0.2
  holdout: 0
  text:
    remove_links: true
    remove_mentions: true
    remove_hashtags: true
    remove_punctuation: true
    remove_stop_words: true
    stem: true
    max_tokens: 40
    glove: glove.twitter.27B.25d.txt
method:
  class_path: FedMD
  init_args:
    participants:
      - network: TextMLP
      - network: TextLSTM
      - network: {class_path: TextLSTM, init_args: {recurrent_dropout: 0.2, dropout: 0.2}}
      - network: {class_path: TextLSTM, init_args: {conv_channels: 64, dropout: 0.2}}
      - network: {class_path: TextLSTM, init_args: {bidirectional: true}}
      - network: {class_path: TextMLP, init_args: {glove: true}}
      - network: {class_path: TextLSTM, init_args: {glove: true}}
      - network: {class_path: TextLSTM, init_args: {recurrent_dropout: 0.2, dropout: 0.2, glove: true}}
      - network: {class_path: TextLSTM, init_args: {conv_channels: 64, dropout: 0.2, glove: true}}
      - network: {class_path: TextLSTM, init_args: {bidirectional: true, glove: true}}
    public: {rounds: 3, batch_size: 128, lr: 0.003}
    private: {rounds: 1, epochs: 1, batch_size: 128, lr: 0.001}
    collaborate: {rounds: 3, epochs: 1, batch_size: 128, lr: 0.0005}
    digest: {batch_size: 128, lr: 0.001}
    alignment: 5000
    pooled: {rounds: 1, epochs: 1, batch_size: 128, lr: 0.002}
    correct: false
    with_control: true
    with_pooled: true
trainer:
  evaluate_every: 10
