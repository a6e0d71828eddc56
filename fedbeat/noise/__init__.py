"""Label noise: the table T, the loss through it, and what to believe of a label."""
