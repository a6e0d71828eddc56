"""The target for a number, with its intervals, metrics and model of wrong labels."""

from fedbeat.targets.number.target import Number

__all__ = ["Number"]
