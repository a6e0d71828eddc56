"""A reviewer's verdicts: which rows they are about, what they change, and how a run keeps them."""
