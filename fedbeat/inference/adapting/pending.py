"""Adapting a new joint model to the clients that an earlier run had adapted."""

import logging
from itertools import islice

from fedbeat.data.options import FederatedData
from fedbeat.errors import UserError
from fedbeat.federation.stage import Method
from fedbeat.inference.adapting.adapt import adapt_clients
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.methods.stored import build_stored_method
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.runs.choices import PENDING, choices_of
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


def adapt_pending(
    run: Run, data: FederatedData | None = None, method: Method | None = None
) -> None:
    """Make the choices that `inherit_choices` left open, once the run is finished.

    Pass the run's `data` and `method` if they cannot be rebuilt from its config.
    """
    pending = {
        client: choice for client, choice in choices_of(run).items() if choice["kept"] == PENDING
    }
    if not pending or not run.summary["finished"]:
        return
    log.info("The earlier run was adapted to its clients. Adapting this one too.")
    try:
        methods = {
            client: build_stored_method(choice["method"]) if choice["method"] else method
            for client, choice in pending.items()
        }
        choices = adapt_clients(TrainedModel(run), data, methods)
    except UserError as error:  # The joint model is trained and stored all the same.
        log.warning("Cannot adapt the clients again: %s Then run `fedbeat adapt`.", error)
        return
    kept = (f"{choice.kept} for {client}" for client, choice in choices.items())
    not_shown = len(choices) - MAX_CLIENTS_SHOWN
    more = f", and a choice for {not_shown:,} more" if not_shown > 0 else ""
    log.info("Adapted again. Kept: %s%s.", ", ".join(islice(kept, MAX_CLIENTS_SHOWN)), more)
