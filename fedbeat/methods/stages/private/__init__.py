"""Training under differential privacy: the server descends along noised sums of clipped gradients.

Local epochs would let one row change a whole update, so each step is one exchange.

A little of the budget goes to the number of rows, and up to 30% to the features' scaling. Of the
rest, small shares pay for a text's common terms, for T and for calibration. Gradients get all else.
"""
