# FedMD's second experiment: CIFAR-10 is public, and six classes of CIFAR-100 are private. For a GPU.
# It follows the original code in kind: CNNs of two or three layers, and 20 rounds of 5,000 samples.
# The widths, the six classes and the epochs of phases A, B and D are ours.
data:
  source: cifar100
  classes: [0, 2, 20, 63, 71, 82]
  public: cifar10
  clients: 10
  samples_per_client: 18
  split: BalancedIID
  holdout: 0
method:
  class_path: FedMD
  init_args:
    participants:
      - network: {class_path: SmallCNN, init_args: {channels: [128, 256], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [128, 384], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [128, 512], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [256, 256], hidden: 0, dropout: 0.3}}
      - network: {class_path: SmallCNN, init_args: {channels: [256, 512], hidden: 0, dropout: 0.4}}
      - network: {class_path: SmallCNN, init_args: {channels: [64, 128, 256], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [64, 128, 192], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [128, 192, 256], hidden: 0, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [128, 128, 128], hidden: 0, dropout: 0.3}}
      - network: {class_path: SmallCNN, init_args: {channels: [128, 128, 192], hidden: 0, dropout: 0.3}}
    public: {rounds: 20, batch_size: 128}
    private: {rounds: 1, epochs: 25, batch_size: 6}
    collaborate: {rounds: 20, epochs: 4, batch_size: 6}
    digest: {batch_size: 256}
    alignment: 5000
    pooled: {rounds: 1, epochs: 25, batch_size: 16}
    correct: false
    with_control: true
    with_pooled: true
