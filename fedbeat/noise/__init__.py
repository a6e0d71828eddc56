"""The mathematics of label noise, as plain functions on tensors.

The *transition matrix* T, [C, C], has T[i, j] = P(label = j | true class = i), so its rows sum to
one. cleanlab uses the transpose. N is the number of rows, and C the number of classes.
"""
