# The default on about 4,400 images whose classes fall from 10 to 1. The test set is balanced.
data: {source: fashion_mnist, clients: 7, samples_per_client: 630, split: LongTail}
trainer: {evaluate_every: 100}
methods: [Auto]
settings:
  30%: {data.noise: InstanceDependent}
  True labels:
