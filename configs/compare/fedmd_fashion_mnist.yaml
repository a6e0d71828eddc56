# Different networks and wrong labels at once. All methods have the same plans.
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
