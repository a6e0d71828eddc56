# LEAF's FedAvg on Sentiment140, with one client for each user who has enough tweets.
config: leaf_tweets
methods: [FedAvg]
grid:
  data.split.min_samples: [3, 10]
seeds: [1, 2, 3]
figures: [test_accuracy, median_client_accuracy]
