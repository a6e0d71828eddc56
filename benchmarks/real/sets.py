"""Finding data sets, cutting them in two, and flipping their labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

FLIPPED = 0.2
# With flips by a column, this share is wrong among the rows of one kind.
FLIPPED_IN_KIND = 0.8


@dataclass(frozen=True)
class Parts:
    """The training and the test rows, and the training rows' true labels, as far as is known."""

    train: pd.DataFrame
    test: pd.DataFrame
    true: np.ndarray
    is_arrays: bool

    @property
    def wrong(self) -> np.ndarray:
        return self.train.label.to_numpy() != self.true

    def written(self, folder: Path) -> tuple[Path, pd.DataFrame | np.ndarray]:
        """A file of the training rows in the set's own format, and the test inputs to match."""
        if not self.is_arrays:
            self.train.to_csv(folder / "train.csv", index=False)
            return folder / "train.csv", self.test
        x, test = (each.filter(regex=r"^x\d").to_numpy() for each in (self.train, self.test))
        others = self.train.filter(["label", "client"]).rename(columns={"label": "y"})
        np.savez(folder / "train", x=x, **{name: others[name].to_numpy(str) for name in others})
        return folder / "train.npz", test


def sets_under(path: Path) -> Iterator[Path]:
    """A set is a CSV file, or a folder with `train` and `test` as CSV or `.npz`."""
    if ".csv" in path.suffixes or _file(path, "train"):
        yield path
    elif path.is_dir() and not any(path.glob("train.*")):
        for each in sorted(path.iterdir()):
            yield from sets_under(each)


def parts(path: Path, seed: int, flip: str | None) -> Parts:
    """A file is split 70 to 30. A folder may have a `truth.csv`, with a column `true_label`."""
    if path.is_dir():
        train, test = (_read(_file(path, part)) for part in ("train", "test"))
    else:
        whole = pd.read_csv(path, na_values="?")
        train, test = train_test_split(
            whole, test_size=0.3, random_state=seed, stratify=whole.label
        )
    train, test = (each.reset_index(drop=True).astype({"label": str}) for each in (train, test))
    is_noisy = (path / "truth.csv").is_file()
    true = pd.read_csv(path / "truth.csv").true_label.astype(str) if is_noisy else train.label
    if flip:
        train = train.assign(label=_flipped(train, seed, flip))
    return Parts(train, test, true.to_numpy(object), is_arrays=(path / "train.npz").is_file())


def _flipped(train: pd.DataFrame, seed: int, flip: str) -> np.ndarray:
    labels = train.label
    random, classes = np.random.default_rng(seed), labels.value_counts().index.to_numpy()
    flipped, codes = random.random(len(labels)) < FLIPPED, pd.Categorical(labels, classes).codes
    if flip == "one_way":  # The commonest class is mistaken for the next.
        flipped &= codes == 0
    if flip == "column":
        flipped = _one_kind(train, random) & (random.random(len(labels)) < FLIPPED_IN_KIND)
    shift = random.integers(1, len(classes), len(labels)) if flip == "even" else 1
    return classes[(codes + flipped * shift) % len(classes)]


def _one_kind(train: pd.DataFrame, random: np.random.Generator) -> np.ndarray:
    """Draw a category, or the top quarter of a number, that 15 to 40% of the rows have."""
    kinds = []
    for _, column in train.drop(columns=["label", "client"], errors="ignore").items():
        if column.dtype.kind in "if" and column.nunique() > 10:
            kinds.append(column > column.quantile(0.75))
        else:
            kinds += [column == value for value in column.dropna().unique()]
    kinds = [kind.to_numpy() for kind in kinds if 0.15 <= kind.mean() <= 0.4]
    return kinds[random.integers(len(kinds))]


def _file(folder: Path, part: str) -> Path | None:
    return min((*folder.glob(f"{part}.csv*"), *folder.glob(f"{part}.npz")), default=None)


def _read(path: Path | None) -> pd.DataFrame:
    assert path is not None
    if path.suffix != ".npz":
        return pd.read_csv(path)
    arrays = np.load(path)
    others = {"label": arrays["y"]} | ({"client": arrays["client"]} if "client" in arrays else {})
    return pd.DataFrame(arrays["x"]).add_prefix("x").assign(**others)
