# The recommended text config, with equal class shares and with strongly differing ones.
extends: tweets.yaml
config: fedmd_tweets_recommended
settings:
  equal shares:
  Dirichlet 0.5: {data.split: Dirichlet, data.split.alpha: 0.5}
