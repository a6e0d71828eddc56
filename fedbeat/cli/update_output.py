"""The end of a run with `--init_from`: comparing the new model with the old one."""

import logging
from functools import partial
from pathlib import Path

from fedbeat.errors import UserError
from fedbeat.inference.adapting.pending import adapt_pending
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.inference.update_comparison import Update, compare_models, describe_changes
from fedbeat.reports.metric_names import format_metric, metric_title
from fedbeat.runs.choices import inherit_choices
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


def finish_site_update(new: str | Path, old: str | Path) -> None:
    """Adapt a site again, if it was adapted. Only the site knows its earlier folder."""
    inherit_choices(Run(new), Run(old))
    adapt_pending(Run(new))
    print_update(new, old)


def print_update(new: str | Path, old: str | Path) -> None:
    """Print how the models in two run folders differ, and how they score on held-out rows."""
    try:
        for change in describe_changes(TrainedModel.of(new), TrainedModel.of(old)):
            print(change)
        update = compare_models(TrainedModel.of(new), TrainedModel.of(old))
    except UserError as error:  # The new model is trained and stored all the same.
        log.warning("The model of %s cannot be compared on this data: %s", old, error)
        return
    if update is None:
        log.warning("No rows are held out, so the model of %s cannot be compared.", old)
        return
    if update.metric == "accuracy":
        print(_describe_agreement(update, new, old))
    else:
        print(_describe_headline(update, new, old))
    if update.left_out:
        print(f"That leaves out {update.left_out:,} held-out rows which the old model trained on.")


def _describe_agreement(update: Update, new: str | Path, old: str | Path) -> str:
    conclusion = f"The new one is {update.verdict}: {update.gain.format('+.1%')}."
    if Run(new).summary["noise"]["low"] > 0:  # A model that has unlearnt mistakes agrees less.
        conclusion = "Some of those labels are wrong, so that does not show which model is better."
    return (
        f"On {update.rows:,} held-out rows, the new model agrees with {update.new:.1%} of the "
        f"labels, and that of {old} with {update.old:.1%}. {conclusion}"
    )


def _describe_headline(update: Update, new: str | Path, old: str | Path) -> str:
    show = partial(format_metric, update.metric)
    change = f"{show(update.gain.value)} ({show(update.gain.low)} to {show(update.gain.high)})"
    conclusion = f"The new one is {update.verdict}: a change of {change}."
    new_tags, old_tags = (set(Run(run).data["description"]["classes"]) for run in (new, old))
    if new_tags != old_tags:
        conclusion = "Each is scored on its own tags, so that does not show which model is better."
    return (
        f"On {update.rows:,} held-out rows, the new model's {metric_title(update.metric)} is "
        f"{show(update.new)}, and that of {old} is {show(update.old)}. {conclusion}"
    )
