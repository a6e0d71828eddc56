"""Models that are fitted from sums over rows: linear, trees, and their stacking."""
