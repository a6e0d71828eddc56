"""What all clients agree on about their data, and how they come to it."""

from fedbeat.data.description.description import Description

__all__ = ["Description"]
