# The trainer's options for aggregation, SCAFFOLD and co-teaching, on skewed and noisy clients.
data:
  source: fashion_mnist
  clients: 10
  samples_per_client: 600
  split: {class_path: Dirichlet, init_args: {alpha: 0.3}}
  noise: {class_path: InstanceDependent, init_args: {rate: 0.3}}
  client_test_share: 0.2
  test_samples: 4000
network: SmallCNN
method: JointTransition
trainer: {evaluate_every: 100}
methods:
  FedAvg: {method: FedAvg}
  FedAdam: {method: FedAvg, trainer.server_optimizer: adam}
  SCAFFOLD: {method: SCAFFOLD}
  Co-teaching: {method: CoTeaching, method.forget: 0.3}
  JointTransition:
  JointTransition, momentum: {trainer.server_optimizer: momentum}
  JointTransition, adam: {trainer.server_optimizer: adam}
  JointTransition, yogi: {trainer.server_optimizer: yogi}
  JointTransition, fp16: {trainer.compress: fp16}
  JointTransition, int8: {trainer.compress: int8}
  JointTransition, topk: {trainer.compress: topk}
  JointTransition, own batch norm: {trainer.personal: batch_norm}
  JointTransition, own head: {trainer.personal: head}
figures: [test_accuracy, client_accuracy, bytes_up, bytes_down]
