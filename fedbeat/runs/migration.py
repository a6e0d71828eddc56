"""Turning what releases 0.1 and 0.2 stored, in formats 1 and 2, into today's form.

No other code knows of those formats. Each function takes a file's content, with its
`format_version`, and returns it as today's code would have stored it. Nothing is written.
"""

import re
from collections.abc import Mapping
from typing import Any

Content = dict[str, Any]

LAST_OLD_FORMAT = 2

_BRIER = re.compile(r"(client/.*/)?(holdout_)?brier")
_ADDED_TRAINER_OPTIONS = (
    *("server_optimizer", "server_lr", "compress", "top_share", "personal", "steps", "privacy"),
)
_EARLIER_DEFAULTS: dict[str, Content] = {
    "fedbeat.FedBeat": {"threshold": 0.65},
    "fedbeat.FedMD": {"correct": False},
}
_UNKNOWN_NOISE = {"estimate": None, "low": 0.0, "high": 1.0}
_ROLES = ("label", "client", "text", "image", "id", "group")
# What the releases did is spelt out, so that a stored run does not follow a change of the defaults.
_GAP_CODES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "?", "-", "--", ".")
_TABLE_OPTIONS = ("encoding", "sheet", "header", "decimal", "date_order")


def is_old(content: Mapping[str, Any]) -> bool:
    """Return whether a file needs migrating. A user's config need not name its format."""
    return content.get("format_version") in range(1, LAST_OLD_FORMAT + 1)


def has_receipts(manifest: Mapping[str, Any]) -> bool:
    """Return whether a comparison has recorded which files it wrote."""
    return not is_old(manifest)


def migrate_config(config: Content) -> Content:
    """Migrate `config.yaml`, or a user's copy of it. The schema has replaced `data.edition`."""
    if not is_old(config):
        return config
    config = _shorten_class_paths(config)
    if isinstance(config.get("data"), dict):
        config["data"].pop("edition", None)
    if isinstance(config.get("trainer"), dict):
        config["trainer"] = dict.fromkeys(_ADDED_TRAINER_OPTIONS) | config["trainer"]
    method = config.get("method")
    if isinstance(method, dict) and method.get("class_path") == "fedbeat.FedMD":
        config["method"] = _migrate_fedmd(method)
    return config


def earlier_defaults_in(config: Content) -> Content:
    """Return the method's options that have an earlier release's default, where today's is None."""
    method = config["method"]
    defaults = _EARLIER_DEFAULTS.get(method["class_path"], {})
    return {name: value for name, value in defaults.items() if method["init_args"][name] == value}


def migrate_data(facts: Content, data_options: Mapping[str, Any]) -> Content:
    """Migrate `data.json` or `sites.json`, given the options under `data` in the run's config.

    Today's readers may find other rows in the same files, as in a folder of shards. So another
    fingerprint does not show that the files have changed. Under ε the budget is tied to the
    fingerprint, which must therefore match.
    """
    if not is_old(facts):
        return facts
    description = _migrate_description(facts["description"], data_options)
    return {**facts, "description": description, "may_read_otherwise": not description["releases"]}


def migrate_summary(summary: Content, num_classes: int) -> Content:
    """Migrate `summary.json`."""
    no_privacy = {"epsilon": None, "delta": None, "secure": False}
    added = {"privacy": no_privacy, "noise": _UNKNOWN_NOISE}
    return added | migrate_metrics(summary, summary, num_classes)


def migrate_details(details: Content, num_classes: int, method: str) -> Content:
    """Migrate a stage's `figures.json`. Format 1 did not record what the stage hands over."""
    details = _shorten_class_paths(migrate_metrics(details, details, num_classes))
    settings = details["settings"]
    if (method, settings["kind"]) == ("JointTransition", "Averaging"):
        settings["kind"] = "GuardedWarmup"
    if settings.pop("relabel", False):
        settings["kind"] = "CollaborateOnPosteriors"
    trains_estimator = "fedbeat.TransitionEstimator" in str(settings.get("module"))
    return {"hands_over": "estimator" if trains_estimator else "classifier", **details}


def migrate_metrics(metrics: Any, stamped: Mapping[str, Any], num_classes: int) -> Any:
    """Halve the Brier scores of two classes in nested dicts. `stamped` has their format."""
    if not is_old(stamped) or num_classes != 2 or not isinstance(metrics, dict):
        return metrics
    return {
        name: value / 2
        if isinstance(value, float) and _BRIER.fullmatch(name)
        else migrate_metrics(value, stamped, num_classes)
        for name, value in metrics.items()
    }


def migrate_checkpoint(checkpoint: Content) -> Content:
    """Migrate a `.ckpt`. Its `state` becomes None if no stage of today can go on from it."""
    if not is_old(checkpoint):
        return checkpoint
    checkpoint = dict(checkpoint)
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = _shorten_class_paths(checkpoint["hyper_parameters"])
    if "round" in checkpoint and "state" in checkpoint:
        checkpoint.setdefault("steps", {})
    state = checkpoint.get("state")
    if isinstance(state, dict) and "mixture" in state:  # Auto's `blend`, before its learners.
        checkpoint["state"] = None
    elif isinstance(state, dict) and isinstance(state.get("counts"), dict):  # FedBeat's `extract`.
        checkpoint["state"] = {"total": state.get("total", sum(state["counts"].values()))}
    return checkpoint


def _migrate_fedmd(method: Content) -> Content:
    """Give FedMD the option `correct`, which has replaced `relabel`."""
    options = dict(method.get("init_args", {}))
    options.setdefault("correct", options.pop("relabel", False))
    return {**method, "init_args": options}


def _migrate_description(description: Content, data_options: Mapping[str, Any]) -> Content:
    """Spell out as values of the schema what the release did in its code."""
    description = {"hides_sizes": False, "releases": [], "linear_range": 2.0, **description}
    description |= {"checked": 0, "drawn": 0, "found_wrong": 0, "noise": _UNKNOWN_NOISE}
    description |= {"withheld": [], "hides_rare_names": False, "has_fixed_cohort": False}
    if description["releases"]:  # A stored reply is free only at the same noise and of its shape.
        description |= {"allows_exact_bound": False, "allows_curves": False}
    roles = [*(f"{role}_column" for role in _ROLES), "ignore"]
    rules: dict[str, Content] = {
        "roles": {name: data_options.get(name) for name in roles},
        "table_format": {name: data_options.get(name) for name in _TABLE_OPTIONS},
        "resampling": {"jpeg_oversampling": 2, "max_pixels": 16_000_000},
        "holdout": {
            "share": data_options["holdout"],
            "test_share": data_options["client_test_share"],
            "draw": "key",
            "find_groups": False,
        },
    }
    rules["table_format"] |= {"percent_formats": ".*%$", "gap_codes": list(_GAP_CODES)}
    rules["table_format"] |= {"error_values": "", "two_digit_years": "posix"}
    rules["table_format"] |= {"reads_limits": False, "rescales_percentages": False}
    if description.get("tokenizer"):
        description["tokenizer"] = {**description["tokenizer"], "joins_marks": False}
    rules["table_format"]["is_plain_grid"] = True
    features = [*description.get("columns", ()), *description.get("beside_text", ())]
    rules["roles"]["settled_features"] = [column["name"] for column in features]
    if description.pop("edition", 1) == 1:  # Release 0.2 could follow the rules of 0.1.
        rules["table_format"]["percent_formats"] = None
        rules["resampling"] = {"jpeg_oversampling": None, "max_pixels": None}
        rules["holdout"]["draw"] = "chance"
        description["linear_range"] = None
        description["columns"] = [
            column if column["categories"] is None else {**column, "detail": "exact"}
            for column in description["columns"]
        ]
    if description["encoder"]:
        description["encoder"] = {"digest_version": 1, **description["encoder"]}
    return {**description, "rules": {**rules, "has_fixed_image_shape": False}}


def _shorten_class_paths(content: Any) -> Any:
    """Return a copy of nested options in which fedbeat's classes are named without their module."""
    if type(content) in (list, tuple):
        return type(content)(map(_shorten_class_paths, content))
    if not isinstance(content, dict):
        return content
    shortened = {name: _shorten_class_paths(value) for name, value in content.items()}
    path = content.get("class_path")
    if isinstance(path, str) and path.startswith("fedbeat."):
        shortened["class_path"] = f"fedbeat.{path.rpartition('.')[2]}"
    return shortened
