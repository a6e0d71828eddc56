"""Whether joining is better for a client, and the model that serves it best."""
