"""A federation between separate sites. Each keeps one WebSocket open to the coordinator."""
