"""Reading run folders. Nothing here imports torch."""
