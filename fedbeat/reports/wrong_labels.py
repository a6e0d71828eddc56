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


def describe_run(run: Run, folder: str | None = None) -> Iterator[str]:
    """Yield sentences on a finished run's wrong labels. With `folder`, they end in a command."""
    description = run.data["description"]
    if (noise := run.summary["noise"])["estimate"] is not None:
        labels = sum(description["sizes"].values()) + description["held_out"]
        yield describe_checks(noise, labels, description["checked"], description["found_wrong"])
        yield from _describe_accuracy(run)
        yield _advise(run, labels, description["found_wrong"] / labels)
    elif (disputed := run.figure("disputed")) is not None:
        rows = sum(description["sizes"].values())
        yield from describe_unchecked(run, folder, disputed, rows)
    elif (agreement := run.figure("holdout_agreement")) is not None:
        yield from describe_unchecked(run, folder, 1 - agreement, description["held_out"])
    else:
        yield from describe_unchecked(run, folder, None, 0)


def describe_unchecked(
    run: Run, folder: str | None, disputed: float | None, rows: int
) -> Iterator[str]:
    """Yield what can be said without a draw. `disputed` is a share of so many unseen rows."""
    yield "How many labels are wrong cannot be told until enough are drawn at random and checked."
    if disputed is not None and rows:
        yield (
            f"If mistakes fall by chance, it is 0% to {wilson_interval(disputed, rows)[1]:.0%}: "
            "the model disputes no more, and its own errors are among those. Mistakes that follow "
            "from the input, as a rule's do, look like the truth, so there may be many more."
        )
    if folder is None:
        return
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


def _describe_accuracy(run: Run) -> Iterator[str]:
    """Yield the estimate of the accuracy against true labels, if the run has one."""
    accuracy, gain = run.figure("true_accuracy"), run.figure("true_gain")
    if accuracy is not None and gain is not None:
        margin = Z_95 * (run.figure("true_accuracy_error") or 0)
        yield (
            f"Against true labels, the accuracy is about {accuracy:.0%} "
            f"({max(accuracy - margin, 0):.0%} to {min(accuracy + margin, 1):.0%}). Before "
            f"learning from the checks, it was about {min(accuracy - gain, 1):.0%}."
        )


def _advise(run: Run, labels: int, mended_share: float) -> str:
    """Say whether more checking is likely to pay, in a run that has an estimate of its noise."""
    noise = run.summary["noise"]
    if (most := noise["high"] - mended_share) < FEW_WRONG:
        left = f"at most about {labels * most:z,.0f} wrong labels are left"
        return f"More checking is unlikely to pay: {left}."
    left = f"about {labels * (noise['estimate'] - mended_share):z,.0f} wrong labels are left"
    if run.target != "classes":
        return f"More checking would mend more rows, since {left}."
    if run.figure("trust") is None:
        return (
            f"The checks have mended their own rows alone, and {left}. Auto, JointTransition and "
            "FedBeat correct other rows too, from 50 drawn checks on."
        )
    if (gain := run.figure("true_gain")) is None:
        return (
            f"Whether more checking would pay cannot be told, though {left}. That takes checks at "
            "all clients and, for a network, held-out rows."
        )
    has_helped = gain > max(MIN_GAIN, run.figure("true_gain_error") or 0)
    if has_helped and noise["estimate"] - mended_share >= FEW_WRONG:
        return f"More checking is likely to pay: these checks have helped, and {left}."
    return f"These checks have not clearly helped the model. More would mend labels, since {left}."
