"""A penalised linear model from summed gradients. Read `learner` first."""
