# FedMD on letters, where half of the clients have 40% wrong labels.
config: fedmd_letters_batch_norm
method.with_control: false
method.with_pooled: false
data: {noise: {class_path: Symmetric, init_args: {rate: 0.4, clients: [0, 2, 4, 6, 8]}}}
methods:
  FedMD:
  Quality: {method.consensus.weights: quality}
  GCE: {method.loss: GeneralisedCrossEntropy}
  Relabel: {method.relabel: true}
  Relabel and quality: {method.relabel: true, method.consensus.weights: quality}
