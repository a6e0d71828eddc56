"""Files that hold only labels, row for row with a data set, such as CIFAR-10N's."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbeat.errors import UserError, require

_RECONSTRUCT = np.empty(0).__reduce__()[0]
# What a pickled dict of integer arrays refers to, under NumPy 1's name and NumPy 2's.
_SAFE_GLOBALS: list[Any] = [
    _RECONSTRUCT,
    (_RECONSTRUCT, "numpy.core.multiarray._reconstruct"),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"]},
]


def read_label_sets(path: Path) -> dict[str, np.ndarray]:
    """Read a dict of integer arrays that `torch.save` wrote, without running any of its code."""
    require(path.is_file(), f"There is no file {path}.")
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            content = torch.load(path, weights_only=True)
        return {name: np.asarray(labels, dtype=np.int64) for name, labels in content.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError) as error:
        raise UserError(f"{path} is not a dict of integer arrays saved by torch.save.") from error
