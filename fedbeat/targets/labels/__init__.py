"""The target for several tags a row, with its calibration and metrics."""

from fedbeat.targets.labels.target import SEPARATOR, Labels

__all__ = ["SEPARATOR", "Labels"]
