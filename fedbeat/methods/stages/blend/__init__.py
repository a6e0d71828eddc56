"""The stages of `Auto`: a linear model and boosted trees from sums, and their blend.

Every client gives each of its training samples to one fold. A model is fitted without each fold,
all in the same exchanges, so every sample has a prediction from a model that never saw it.
"""
