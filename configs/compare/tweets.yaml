# The ten models of the FedMD paper on Sentiment140, phases A to D and the control.
config: fedmd_tweets
methods: [FedMD]
seeds: [1, 2, 3]
figures:
  - public/test_accuracy
  - private/test_accuracy
  - collaborate/test_accuracy
  - control/test_accuracy
  - pooled/test_accuracy
