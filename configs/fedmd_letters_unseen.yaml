# As fedmd_letters, but each client has four of the six letters, and never sees the other two.
data:
  source: emnist_letters
  classes: [0, 1, 2, 3, 4, 5]
  public: mnist
  public_samples: 20000
  clients: 10
  samples_per_client: 12
  split:
    class_path: SomeClasses
    init_args: {classes_per_client: 4}
  holdout: 0
method:
  class_path: FedMD
  init_args:
    participants:
      - network: {class_path: SmallCNN, init_args: {channels: [16, 32], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 48], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 64], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [24, 32], hidden: 0, norm: group, dropout: 0.3}}
      - network: {class_path: SmallCNN, init_args: {channels: [24, 48], hidden: 0, norm: group, dropout: 0.4}}
      - network: {class_path: SmallCNN, init_args: {channels: [8, 16, 64], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [8, 32, 48], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 24, 64], hidden: 0, norm: group, dropout: 0.2}}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 32, 32], hidden: 0, norm: group, dropout: 0.3}}
      - network: {class_path: SmallCNN, init_args: {channels: [16, 32, 64], hidden: 0, norm: group, dropout: 0.3}}
    public: {rounds: 1, batch_size: 64}
    private: {rounds: 1, epochs: 100, batch_size: 6}
    collaborate: {rounds: 8, epochs: 10, batch_size: 6}
    digest: {batch_size: 32, lr: 0.003, schedule: linear}
    alignment: 1500
    augment: {flip: true, shift: 2}
    revisit_first: true
    pooled: {rounds: 1, epochs: 25, batch_size: 16}
    correct: false
    with_control: true
    with_pooled: true
trainer:
  evaluate_every: 8
