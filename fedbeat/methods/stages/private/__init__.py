"""Training under differential privacy: the server descends along noised sums of clipped gradients.

Local epochs would let one row change a whole update, so each step is one exchange.
"""
