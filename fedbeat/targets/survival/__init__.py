"""The target for a time to an event, with its grid, calibration, metrics and checks."""

from fedbeat.targets.survival.target import CENSORED, Survival

__all__ = ["CENSORED", "Survival"]
