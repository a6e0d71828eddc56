# FedMD's correction on tweets, with ten different networks that have no recurrence.
config: fedmd_tweets
data.text.glove: null
method.with_control: false
method.with_pooled: false
method.participants:
  - network: TextMLP
  - network: {class_path: TextMLP, init_args: {embedding_size: 16}}
  - network: {class_path: TextMLP, init_args: {embedding_size: 8, hidden: [32]}}
  - network: {class_path: TextMLP, init_args: {embedding_size: 16, hidden: [32, 32]}}
  - network: {class_path: TextMLP, init_args: {embedding_size: 16, hidden: [128], dropout: 0.2}}
  - network: {class_path: TextMLP, init_args: {embedding_size: 32, hidden: [], dropout: 0.3}}
  - network: {class_path: TextBag, init_args: {pairs: 16384}}
  - network: {class_path: TextBag, init_args: {pairs: 32768, embedding_size: 4}}
  - network: {class_path: TextBag, init_args: {pairs: 8192, embedding_size: 16, dropout: 0.2}}
  - network: {class_path: TextBag, init_args: {pairs: 65536, embedding_size: null}}
methods:
  FedMD: {method.correct: true}
  FedMD, uncorrected:
settings:
  True labels:
  30%: {data.noise: {class_path: Symmetric, init_args: {rate: 0.3}}}
figures: [test_accuracy, public/test_accuracy, disputed]
