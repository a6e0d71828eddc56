"""Recording which clients missed a round, and waiting for real sites to come back."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedbeat.errors import TemporaryError
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.protocol import TooFewReplies
from fedbeat.files import append_csv
from fedbeat.notices import Minor

log = logging.getLogger(__name__)

ABSENCES_FILE = "absences.csv"
# A site that drops out of one round this often will keep doing so, as when it is too slow.
MAX_ATTEMPTS = 5


class StillAbsent(TooFewReplies, TemporaryError):
    """A site that the run needs has not come back in time."""


def record_absences(
    run_dir: Path, stage: str, round: int, reasons: Mapping[str, str], is_counted: bool
) -> None:
    """Append a row for each client that missed a round, with the reason.

    Args:
        is_counted: Whether the round counted without those clients.
    """
    rows = [
        {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "stage": stage,
            "round": round,
            "client": client,
            "reason": reason.partition("\n")[0],
            "round_counted": is_counted,
        }
        for client, reason in reasons.items()
    ]
    append_csv(run_dir / ABSENCES_FILE, rows)


class Absences:
    """Counts how often each site has made each round of one stage fail."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._failures = Counter[tuple[str, int]]()

    def wait_for_return(self, absent: Sequence[str], round: int, error: TooFewReplies) -> None:
        """Return once the round that failed with `error` can be played again, or else raise."""
        attendance, needs_all = self._federation.attendance, self._federation.needs_every_client
        names = (" and " if needs_all else " or ").join(absent)
        self._failures.update((name, round) for name in absent)
        attempts = max(self._failures.values())
        if attempts >= MAX_ATTEMPTS:
            raise TooFewReplies(
                f"{error}\nThis round has failed {attempts} times for want of {names}. See that "
                "site's output. If it is only slow, run the same command with a longer --timeout."
            )
        log.warning(
            Minor("%s\nThe round does not count. Waiting up to %g s for %s to come back."),
            error,
            attendance.seconds,
            names,
        )
        if not attendance.wait_for(absent, len(absent) if needs_all else 1):
            raise StillAbsent(
                f"{error}\nWaited {attendance.seconds:g} s for {names} in vain. Every finished "
                "round is kept, so the same command resumes the run. To go on without a site, "
                "start a new run in new folders."
            )
