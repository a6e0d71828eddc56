# FedMD with wrong labels: five different networks have 600 images each, half of them mislabelled,
# and share 5,000 images without labels.
data:
  source: fashion_mnist
  clients: 5
  samples_per_client: 600
  public_share: 0.1
  public_samples: 5000
  public_labels: false
  noise:
    class_path: InstanceDependent
    init_args: {rate: 0.5}
method:
  class_path: FedMD
  init_args:
    participants:
      - network: {class_path: MLP, init_args: {hidden: [64]}}
      - network: {class_path: MLP, init_args: {hidden: [128]}}
      - network: {class_path: MLP, init_args: {hidden: [64, 64]}}
      - network: {class_path: MLP, init_args: {hidden: [128, 32]}}
      - network: {class_path: MLP, init_args: {hidden: [96, 48, 48]}}
trainer:
  evaluate_every: 10
