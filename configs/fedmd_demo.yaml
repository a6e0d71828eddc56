# FedMD on scikit-learn's digits: five different networks, unlabelled public data. No download.
data:
  source: digits
  clients: 5
  samples_per_client: 40
  split: BalancedIID
  holdout: 0
  public_share: 0.7
  public_labels: false
method:
  class_path: FedMD
  init_args:
    participants:
      - network: SmallCNN
      - network: {class_path: SmallCNN, init_args: {channels: [32], hidden: 0}}
        plan: {optimizer: SGD, lr: 0.01}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 32, 64], hidden: 0}}
      - network: MLP
        plan: {lr: 0.003}
      - network: {class_path: MLP, init_args: {hidden: [64, 64]}}
        plan: {optimizer: AdamW, lr: 0.003}
    private: {rounds: 2, epochs: 15, batch_size: 10}
    collaborate: {rounds: 8, epochs: 2, batch_size: 10}
    digest: {batch_size: 32}
    pooled: {rounds: 2, epochs: 10, batch_size: 20}
    with_control: true
    with_pooled: true
