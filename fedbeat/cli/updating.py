"""What `--init_from` says of the new model beside the old."""

import logging
from pathlib import Path

from fedbeat.errors import UserError
from fedbeat.inference.trained import Trained
from fedbeat.inference.updating import compared

log = logging.getLogger(__name__)


def print_update(new: str | Path, old: str | Path) -> None:
    try:
        update = compared(Trained.of(new), Trained.of(old))
    except UserError as error:  # The new model is trained and stored all the same.
        log.warning("The model of %s cannot be compared on this data: %s", old, error)
        return
    if update is None:
        log.warning("No rows are held out, so the model of %s cannot be compared.", old)
        return
    gain = update.gain
    verdict = "better" if gain.low > 0 else "worse" if gain.high < 0 else "not clearly different"
    print(
        f"On {update.rows:,} held-out rows, the new model agrees with {update.new:.1%} of the "
        f"labels, and that of {old} with {update.old:.1%}. The new one is {verdict}: "
        f"{gain.written('+.1%')}."
    )
    if not update.is_fair:
        log.warning("The old model may have trained on some of those rows, which favours it.")
