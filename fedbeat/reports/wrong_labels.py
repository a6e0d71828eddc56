"""What `fit`, `audit` and the report say about wrong labels. Cannot tell is never put as none."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fedbeat.runs.run import Run
from fedbeat.targets.ranking import Z_95, wilson_interval

BUDGET = 200
# Below this share of wrong labels, or this gain in accuracy, more checks would change little.
FEW_WRONG, MIN_GAIN = 0.05, 0.01


def format_share(noise: Mapping[str, Any]) -> str:
    """Return a share of wrong labels with its range, or the range alone if that is all there is."""
    span = f"{noise['low']:.0%} to {noise['high']:.0%}"
    if noise["estimate"] is not None:
        return f"{noise['estimate']:.1%} ({span})"
    return "cannot tell" if noise["high"] - noise["low"] > 0.995 else span


def describe_run(run: Run, folder: str) -> Iterator[str]:
    """Yield sentences on a finished run's wrong labels. A command in them names `folder`."""
    if (noise := run.summary["noise"])["estimate"] is not None:
        counts = (int(run.figure(name) or 0) for name in ("labels", "checked", "found_wrong"))
        yield describe_checks(noise, *counts)
        yield from describe_accuracy(run)
        yield advise(run)
    elif (disputed := run.figure("disputed")) is not None:
        rows = sum(run.data["description"]["sizes"].values())
        yield from describe_unchecked(run, folder, disputed, rows)
    elif (agreement := run.figure("holdout_agreement")) is not None:
        yield from describe_unchecked(
            run, folder, 1 - agreement, run.data["description"]["held_out"]
        )
    else:
        yield from describe_unchecked(run, folder, None, 0)


def describe_unchecked(run: Run, folder: str, disputed: float | None, rows: int) -> Iterator[str]:
    """Yield what can be said without a draw. `disputed` is a share of so many unseen rows."""
    yield "How many labels are wrong cannot be told until some are drawn at random and checked."
    if disputed is not None and rows:
        yield (
            f"If mistakes fall by chance, it is 0% to {wilson_interval(disputed, rows)[1]:.0%}: "
            "the model disputes no more, and its own errors are among those. Mistakes that follow "
            "from the input, as a rule's do, look like the truth, so there may be many more."
        )
    is_coordinator = run.data["role"] == "coordinator"
    who, folder = (
        ("Each site can", "FOLDER") if is_coordinator else ("You can", shlex.quote(folder))
    )
    yield f"{who} narrow that down: fedbeat audit {folder} --budget {BUDGET} --output check.html"


def describe_checks(noise: Mapping[str, Any], labels: int, checked: int, found: int) -> str:
    return (
        f"Of the {labels:,} labels as first given, {format_share(noise)} were wrong. That rests on "
        f"{checked:,} checks, which found {found:,}. The range is a 95% interval."
    )


def describe_accuracy(run: Run) -> Iterator[str]:
    """Yield the estimate of the accuracy against true labels, if the run has one."""
    accuracy, first = run.figure("true_accuracy"), run.figure("first_true_accuracy")
    if accuracy is not None:
        margin = Z_95 * (run.figure("true_accuracy_error") or 0)
        yield (
            f"Against true labels, the accuracy is about {accuracy:.0%} "
            f"({max(accuracy - margin, 0):.0%} to {min(accuracy + margin, 1):.0%}). Before "
            f"learning from the checks, it was about {first:.0%}."
        )


def advise(run: Run) -> str:
    """Say whether more checking is likely to pay, in a run that has learnt from checks."""
    noise, labels = run.summary["noise"], run.figure("labels") or 1
    mended = (run.figure("found_wrong") or 0) / labels
    if noise["high"] - mended < FEW_WRONG:
        left = f"at most about {round(labels * (noise['high'] - mended)):,} wrong labels are left"
        return f"More checking is unlikely to pay: {left}."
    left = f"about {round(labels * (noise['estimate'] - mended)):,} wrong labels are left"
    accuracy, first = run.figure("true_accuracy"), run.figure("first_true_accuracy")
    if accuracy is None or first is None:
        return "Whether more checking would pay cannot be told, until all clients have checks."
    if accuracy - first >= MIN_GAIN and noise["estimate"] - mended >= FEW_WRONG:
        return f"More checking is likely to pay: these checks have helped, and {left}."
    return f"More checking would mend labels, since {left}, but may do little for the model."
