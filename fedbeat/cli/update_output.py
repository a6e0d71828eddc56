"""The end of a run with `--init_from`: comparing the new model with the old one."""

import logging
from pathlib import Path

from fedbeat.errors import UserError
from fedbeat.inference.adapting.pending import adapt_pending
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.inference.update_comparison import compare_models, describe_changes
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
    gain = update.gain
    verdict = "better" if gain.low > 0 else "worse" if gain.high < 0 else "not clearly different"
    conclusion = f"The new one is {verdict}: {gain.format('+.1%')}."
    if Run(new).summary["noise"]["low"] > 0:  # A model that has unlearnt mistakes agrees less.
        conclusion = "Some of those labels are wrong, so that does not show which model is better."
    print(
        f"On {update.rows:,} held-out rows, the new model agrees with {update.new:.1%} of the "
        f"labels, and that of {old} with {update.old:.1%}. {conclusion}"
    )
    if update.left_out:
        print(f"That leaves out {update.left_out:,} held-out rows which the old model trained on.")
