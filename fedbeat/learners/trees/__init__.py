"""Gradient-boosted trees from summed histograms. Read `learner` first."""
