"""A method on real data, beside scikit-learn or CatBoost on the pooled rows. See docs/results.md.

    python -m benchmarks.real FOLDER_OR_FILE... [--flip even] [--encoder NAME] [--rival catboost]

Folders are searched for data sets. A file is split 70 to 30, and a folder with `train` and `test`
keeps those. Rows without a column `client` are shared among five clients.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.real.contestants import cached, catboost, cleanlab, federated, pooled
from benchmarks.real.sets import parts, sets_under

# Each column's heading, its key, and its format.
COLUMNS = (
    ("AUROC", "auroc", ".3f"),
    ("Rival", "rival_auroc", ".3f"),
    ("Log loss", "log_loss", ".3f"),
    ("Rival", "rival_log_loss", ".3f"),
    ("Accuracy", "accuracy", ".1%"),
    ("Rival", "rival_accuracy", ".1%"),
    ("Calibration error", "calibration_error", ".3f"),
    ("Accused", "accused", ".1%"),
    ("Audit", "audit_auroc", ".3f"),
    ("cleanlab", "cleanlab", ".3f"),
    ("Client ranks", "client_ranks", ".2f"),
    ("CPU, s", "seconds", ".1f"),
    ("Rival", "rival_seconds", ".1f"),
    ("Round trips", "round_trips", ".0f"),
    ("MB up", "megabytes_up", ".0f"),
)
COMPARED = ("auroc", "log_loss", "accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--method", default="Auto")
    parser.add_argument(
        "--rival", choices=["scikit-learn", "catboost", "none"], default="scikit-learn"
    )
    parser.add_argument("--min_count", type=int, help="In place of the small-count rule's ten.")
    parser.add_argument("--flip", choices=["even", "one_way"], help="Also runs cleanlab.")
    parser.add_argument("--encoder", help="For sets of texts.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--cache", type=Path, default="runs/real", help="Finished results.")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if given.min_count:
        _set_min_count(given.min_count)
    print(f"| Set | {' | '.join(heading for heading, _, _ in COLUMNS)} |")
    print("|---" + "|--:" * len(COLUMNS) + "|")
    means = []
    for path in (each for top in given.sets for each in sets_under(top)):
        seeds = _measured(path, given)
        means.append(seeds.mean())
        print(_row(path.name.partition(".")[0], seeds.mean(), seeds.std()), flush=True)
    table = pd.DataFrame(means)
    print(_row("mean", table.mean(), pd.Series()))
    if given.rival == "catboost":
        losses, times = table.log_loss / table.rival_log_loss, table.seconds / table.rival_seconds
        print(f"\nLog loss over the rival's: mean {losses.mean():.3f}, worst {losses.max():.3f}")
        print(f"Processor time over the rival's: median {times.median():.2f}")


def _set_min_count(count: int) -> None:
    import fedbeat.methods.auto  # noqa: F401  So that every module with the constant is loaded.

    for name, module in sys.modules.items():
        if name.startswith("fedbeat.") and "MIN_COUNT" in vars(module):
            vars(module)["MIN_COUNT"] = count


def _measured(path: Path, given: argparse.Namespace) -> pd.DataFrame:
    """Return a row for each seed. In each metric, the better of scikit-learn's models counts."""
    name = path.name.partition(".")[0] + f"+{Path(given.encoder or '').name}".rstrip("+")

    def result(contestant: Callable[..., Any], key: str, seed: int) -> Any:
        file = given.cache / f"{name}-{given.flip}-{seed}-{key}.json"
        return cached(file, lambda: contestant(parts(path, seed, given.flip), seed, given.encoder))

    ours = partial(
        result, partial(federated, given.method), f"{given.method}{given.min_count or ''}"
    )
    table = pd.DataFrame(map(ours, given.seeds))
    if given.rival == "none":
        return table
    if given.rival == "catboost":
        rival = pd.DataFrame(result(catboost, "catboost", seed) for seed in given.seeds)
        return table.join(rival.add_prefix("rival_"))
    # Sets with noise of their own are wide, so boosting is slow. The linear model has no seed.
    seeds = given.seeds[:1] if (path / "truth.csv").is_file() and not given.flip else given.seeds
    models = pd.concat(pd.DataFrame(result(pooled, "pooled", seed)).T for seed in seeds)
    rivals = models.groupby(level=0).mean()
    best = {key: rivals[key].min() if key == "log_loss" else rivals[key].max() for key in COMPARED}
    if given.flip:
        table["cleanlab"] = [result(cleanlab, "cleanlab", seed)["audit_auroc"] for seed in seeds]
    return table.assign(**{f"rival_{key}": value for key, value in best.items()})


def _row(name: str, means: pd.Series, deviations: pd.Series) -> str:
    cells = [name]
    for _, key, style in COLUMNS:
        spread = f" ± {deviations[key]:{style}}" if key in COMPARED and key in deviations else ""
        cells.append(f"{means[key]:{style}}{spread}".replace("%", "") if key in means else "")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
