"""Regression without a penalty: its terms, its likelihoods, and Newton's method on their sums."""
