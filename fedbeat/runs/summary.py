"""The content of `summary.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedbeat.runs.metrics import Headline, target_kind
from fedbeat.runs.run import FORMAT_VERSION
from fedbeat.runs.stored_stage import StoredStage


def summarize_run(
    config: Mapping[str, Any],
    data: Mapping[str, Any],
    about: Mapping[str, Any],
    stages: Mapping[str, StoredStage],
    finished: Mapping[str, Mapping[str, Any]],
    rounds: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """Return the results of the finished stages.

    Args:
        about: Further entries, such as the run's labels.
        stages: The stages that the method has today.
        finished: The `figures.json` of each finished stage, in order.
        rounds: The rows of `metrics.csv`.
    """
    results = {}
    latest: dict[str, float] = {}
    for name, figures in finished.items():
        results[name] = {"test_accuracy": None, **figures["overall"], "clients": figures["clients"]}
        if name in stages and not stages[name].is_yardstick:
            latest |= figures["overall"]
    target = target_kind(data["description"])
    privacy = config["trainer"].get("privacy") or {}
    spent = [row["epsilon"] for row in (*rounds, *results.values()) if "epsilon" in row]
    return {
        "format_version": FORMAT_VERSION,
        "method": config["method"]["class_path"].rpartition(".")[2],
        "seed": config["seed_everything"],
        **about,
        "yardsticks": [name for name, stage in stages.items() if stage.is_yardstick],
        "finished": all(name in finished for name, stage in stages.items() if stage.is_wanted),
        "seconds": sum(result["seconds"] for result in results.values()),
        "target": target,
        "headline": Headline.of(target, latest.get)._asdict(),
        "test_accuracy": latest.get("test_accuracy"),
        "noise_rate": data["noise_rate"],
        "noise": data["description"]["noise"],
        "privacy": {
            "epsilon": max(spent, default=None),
            "delta": privacy["delta"] if privacy.get("epsilon") else None,
            "secure": privacy.get("secure", False),
        },
        "stages": results,
    }
