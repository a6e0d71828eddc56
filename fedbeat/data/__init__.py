"""Reading data, sharing it among clients, adding label noise and batching."""
