"""What batches are made of: rows of a table, images, texts and an encoder's features."""
