"""Files of earlier formats, as today's code expects them. Only what is in memory changes."""

import re
from typing import Any

_BRIER = re.compile(r"(client/.*/)?(holdout_)?brier")


def upgraded_details(details: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not record what a stage hands over."""
    settings = details["settings"]
    trains_estimator = "fedbeat.TransitionEstimator" in str(settings.get("module"))
    return {"hands_over": "estimator" if trains_estimator else "classifier", **details}


def upgraded_figures(figures: Any, version: int, num_classes: int) -> Any:
    """Up to format 2, the Brier score of two classes was twice the conventional one."""
    if version > 2 or num_classes != 2 or not isinstance(figures, dict):
        return figures
    return {
        name: value / 2
        if isinstance(value, float) and _BRIER.fullmatch(name)
        else upgraded_figures(value, version, num_classes)
        for name, value in figures.items()
    }


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Stored runs keep reading their data, and holding it out, as they began to."""
    version = config["format_version"]
    if version > 2 or not isinstance(config.get("data"), dict):
        return config
    data = {**config["data"], "find_groups": False, "old_readers": True}
    data |= {"edition": 1} if version == 1 else {}
    return {**config, "data": data}
