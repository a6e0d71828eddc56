"""A method on real data, beside scikit-learn on the pooled rows."""
