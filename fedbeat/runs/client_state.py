"""What a client remembers between visits. It is on disk, so memory does not grow with clients."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbeat.files import link_or_copy
from fedbeat.runs import checkpoints
from fedbeat.runs.run import client_folder

# A round, and the number of an exchange within it.
Moment = tuple[float, float]

# Folders within a client's own: its personal weights, the memory of the trainer's steps, and the
# schedulers and loss scaler of its modules.
PERSONAL, STEPS, FITS = "personal", "steps", "fits"

FINAL: Moment = (math.inf, math.inf)
# A stage's end may replace a client's state by these keys, from which no round can go on.
_FOR_THE_AUDIT = {"transition", "outvoted"}
_VERSION = re.compile(r"round-(\d+)\.(\d+)\.ckpt")


@dataclass(frozen=True)
class PrivateState:
    """One client's state in one stage.

    Each version is named after the moment that wrote it, and a visit sees only earlier ones. So a
    round that is played again after a crash starts from the same state as the first time.
    """

    folder: Path

    @classmethod
    def of(cls, run_dir: Path, stage: str, client: str) -> "PrivateState":
        return cls(client_folder(run_dir / stage, client))

    def part(self, name: str) -> "PrivateState":
        """Return state that the loop keeps for the client, apart from what its tasks save."""
        return PrivateState(self.folder / name)

    def load(self, before: Moment = FINAL) -> dict[str, Any] | None:
        """Return the final state, else the newest from before that moment, else None."""
        path = self.folder / "final.ckpt"
        if not path.exists():
            earlier = {moment: file for moment, file in self._versions().items() if moment < before}
            if not earlier:
                return None
            path = earlier[max(earlier)]
        return {
            key: value
            for key, value in checkpoints.load(path).items()
            if key not in checkpoints.STAMPS
        }

    def save(self, now: tuple[int, int], content: Mapping[str, Any]) -> None:
        """Write a version, and keep of the others those that a resumed run may go back to.

        The server may still be writing the round before this one, so that need not count yet.
        """
        checkpoints.save(self.folder / f"round-{now[0]}.{now[1]}.ckpt", content, private=True)
        versions = self._versions()
        committed = max((moment for moment in versions if moment[0] < now[0] - 1), default=(0, 0))
        for moment, path in versions.items():
            if not committed <= moment <= now:
                path.unlink(missing_ok=True)

    def seal(self, last_round: int | None = None) -> None:
        """Once the stage is finished, keep the newest version as `final.ckpt`.

        Args:
            last_round: Also keep the state after this round, from which more rounds would go on.
        """
        for part in (self, self.part(PERSONAL)):
            versions, final = part._versions(), part.folder / "final.ckpt"
            if versions and not final.exists():
                link_or_copy(versions[max(versions)], final)
        self._keep_only(last_round)

    def restore(self, round: int) -> None:
        """Let the final state stand for that after this round, unless `seal` has kept that."""
        for part in (self, self.part(PERSONAL)):
            if not part._versions() and (part.load() or {}).keys() - _FOR_THE_AUDIT:
                link_or_copy(part.folder / "final.ckpt", part.folder / f"round-{round}.0.ckpt")

    def rewind(self, round: int) -> None:
        """Go back to the state after that round. This also undoes `seal`."""
        for part in (self, self.part(PERSONAL)):
            (part.folder / "final.ckpt").unlink(missing_ok=True)
        self._keep_only(round)

    def _keep_only(self, round: int | None) -> None:
        """Delete all versions but the newest up to that round, here and in the loop's parts."""
        for part in (self, self.part(PERSONAL), self.part(STEPS), self.part(FITS)):
            versions = part._versions()
            kept = max(
                (moment for moment in versions if round and moment[0] <= round), default=None
            )
            for moment in versions.keys() - {kept}:
                versions[moment].unlink()

    def _versions(self) -> dict[Moment, Path]:
        matches = {path: _VERSION.fullmatch(path.name) for path in self.folder.glob("round-*")}
        return {(int(match[1]), int(match[2])): path for path, match in matches.items() if match}


def with_personal(
    weights: Mapping[str, Tensor],
    names: Sequence[str],
    states: Iterable[tuple[PrivateState, Moment]],
) -> dict[str, Tensor]:
    """Replace the named weights by a client's personal ones, from the first state that has any.

    Each state is read as it was before its moment.
    """
    saved = (state.part(PERSONAL).load(before) for state, before in states)
    personal: dict[str, Tensor] = next(filter(None, saved), {})
    merged = dict(weights)
    for name in names:
        if name in personal and personal[name].shape == weights[name].shape:
            merged[name] = personal[name].to(weights[name].device)
    return merged


def stages_to_search(products: Mapping[str, str | None], stage: str, product: str) -> list[str]:
    """Return the stages to search for personal weights, from `stage` backwards.

    An estimator starts as a classifier, so the classifiers' stages follow its own.

    Args:
        products: What each of the run's stages hands over, in order.
        product: What the weights are for.
    """
    stages = list(products)[list(products).index(stage) :: -1]
    kinds = dict.fromkeys((product, "classifier"))
    return [name for kind in kinds for name in stages if (products[name] or "classifier") == kind]
