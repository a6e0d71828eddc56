"""A client's side of a round: its visit, its working copy and its private state."""

from fedbeat.federation.client.visit import Client

__all__ = ["Client"]
