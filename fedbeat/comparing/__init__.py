"""Run every method in every setting with every seed. This package imports no method."""
