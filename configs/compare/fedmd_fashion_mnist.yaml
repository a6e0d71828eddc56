# Different networks and wrong labels at once. Each method has its default plans, and then a digest
# in smaller batches.
config: fedmd_fashion_mnist
methods:
  FedMD:
  FedMD, uncorrected: {method.correct: false}
  RHFL:
    method: RHFL
    method.participants:
      - network: {class_path: MLP, init_args: {hidden: [64]}}
      - network: {class_path: MLP, init_args: {hidden: [128]}}
      - network: {class_path: MLP, init_args: {hidden: [64, 64]}}
      - network: {class_path: MLP, init_args: {hidden: [128, 32]}}
      - network: {class_path: MLP, init_args: {hidden: [96, 48, 48]}}
settings:
  50%:
  True labels: {data.noise: null}
  50%, small batches: {method.digest.batch_size: 64}
  True labels, small batches: {data.noise: null, method.digest.batch_size: 64}
