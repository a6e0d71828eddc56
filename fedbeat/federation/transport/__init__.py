"""Carrying messages between the server and the processes that play its clients."""
