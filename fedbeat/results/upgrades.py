"""Files of earlier formats, as today's code expects them. Only what is in memory changes."""

from typing import Any


def upgraded_details(details: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not record what a stage hands over."""
    settings = details["settings"]
    trains_estimator = "fedbeat.TransitionEstimator" in str(settings.get("module"))
    return {"hands_over": "estimator" if trains_estimator else "classifier", **details}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Stored runs keep reading their data, and holding it out, as they began to."""
    version = config["format_version"]
    if version > 2 or not isinstance(config.get("data"), dict):
        return config
    data = {**config["data"], "find_groups": False, "old_readers": True}
    data |= {"edition": 1} if version == 1 else {}
    return {**config, "data": data}
