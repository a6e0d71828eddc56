"""Choosing for each client among the joint model, a local model and a combination of the two."""
