# The server optimisers at their default settings, on the digits.
data: {source: digits, clients: 10}
network: MLP
trainer: {evaluate_every: 100}
methods:
  none:
  momentum: {trainer.server_optimizer: momentum}
  adam: {trainer.server_optimizer: adam}
  yogi: {trainer.server_optimizer: yogi}
settings:
  FedAvg, clean: {method: FedAvg}
  JointTransition, 40%:
    method: JointTransition
    data.noise: {class_path: InstanceDependent, init_args: {rate: 0.4}}
