"""What a budget of checks is worth. This is the job `checks` of `benchmarks.routine`.

True labels stand in for the reviewer on the rows that a way of checking picks, and on no others.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import metrics

import fedbeat as fb
from benchmarks.real.contestants import CLIENTS, GROUP, Scores, cached, cleanlab_quality, scores
from benchmarks.real.sets import Parts, parts, sets_under
from fedbeat.data.verdicts.checks import Checks
from fedbeat.data.verdicts.shares import CheckSums, WrongShare, check_terms
from fedbeat.review.budget import draw_rows

TRAINER = fb.FederatedTrainer("cpu", 1, progress=False, evaluate_every=100)
SCORE_BINS, SLIP_RATE, DRAWS = 10, 0.1, 10


@dataclass(frozen=True)
class Trial:
    """One set and seed. Each of `WAYS` is a method that returns its scores."""

    parts: Parts
    method: Any
    seed: int
    budget: int
    folder: Path

    def unchecked(self) -> Scores:
        return self._scores(self._first)

    def drawn(self) -> Scores:
        return self._scores(self._review(self._first, "drawn", self.budget))

    def shares(self) -> Scores:
        """The share of wrong labels over ten draws. It needs no further training."""
        lines, random = pd.DataFrame(fb.audit(self._first).rows), np.random.default_rng(self.seed)
        is_wrong = torch.tensor(self.parts.wrong[lines.row]).long()
        found = []
        for _ in range(DRAWS):
            drawn = draw_rows(lines.client.to_numpy(), self.budget, 0, random)
            draws = {position: draw for position, _, draw in drawn}
            labels = torch.zeros_like(is_wrong)
            labels[list(draws)] = is_wrong[list(draws)]
            terms = check_terms(Checks.of(labels, torch.zeros_like(labels), draws))
            found.append(self._share_scores(vars(WrongShare.of(CheckSums(*terms.sum(0).tolist())))))
        return pd.DataFrame(found).mean().to_dict()

    def slips(self) -> Scores:
        """The reviewer gives another class one time in ten."""
        return self._scores(self._review(self._first, "slips", self.budget, slip_rate=SLIP_RATE))

    def halves(self) -> Scores:
        """Two reviews, each of which stops half way."""
        earlier = self._review(self._first, "half", self.budget, share=0.5)
        return self._scores(self._review(earlier, "halves", self.budget, share=0.5))

    def random(self) -> Scores:
        rows = np.random.default_rng(self.seed).permutation(len(self.parts.train))
        return self._scores(self._mend("random", rows[: self.budget]))

    def cleanlab(self) -> Scores:
        rows = cleanlab_quality(self.parts, self.seed, None).argsort()
        return self._scores(self._mend("cleanlab", rows[: self.budget]))

    def true(self) -> Scores:
        """All labels are right."""
        (self.folder / "true").mkdir()
        train = self.parts.train.assign(label=self.parts.true)
        source, _ = replace(self.parts, train=train).written(self.folder / "true")
        return {"accuracy": self._accuracy(self._fit("true/run", source=source))}

    @cached_property
    def _files(self) -> tuple[Path, Any]:
        return self.parts.written(self.folder)

    @cached_property
    def _first(self) -> fb.Run:
        return self._fit("first")

    def _fit(self, name: str, earlier: fb.Run | None = None, **options: Any) -> fb.Run:
        group = GROUP if GROUP in self.parts.train else None
        data = replace(
            fb.FederatedData(self._files[0], clients=CLIENTS, group_column=group), **options
        )
        init_from = earlier.path if earlier else None
        return TRAINER.fit(
            self.method, data, seed=self.seed, run_dir=self.folder / name, init_from=init_from
        )

    def _review(
        self, run: fb.Run, name: str, budget: int, share: float = 1, slip_rate: float = 0
    ) -> fb.Run:
        lines = pd.DataFrame(fb.audit(run).draw(budget)[: round(share * budget)])
        classes, random = np.unique(self.parts.true), np.random.default_rng(self.seed)
        shifts = (random.random(len(lines)) < slip_rate) * random.integers(
            1, len(classes), len(lines)
        )
        verdicts = (np.searchsorted(classes, self.parts.true[lines.row]) + shifts) % len(classes)
        lines.assign(corrected=classes[verdicts]).to_csv(self.folder / f"{name}.csv", index=False)
        return self._fit(name, run, corrections=self.folder / f"{name}.csv")

    def _mend(self, name: str, rows: np.ndarray) -> fb.Run:
        verdicts = pd.DataFrame({"row": rows, "corrected": self.parts.true[rows]})
        verdicts.to_csv(self.folder / f"{name}.csv", index=False)
        return self._fit(name, self._first, corrections=self.folder / f"{name}.csv")

    def _accuracy(self, run: fb.Run) -> float:
        predictor = fb.Predictor(run)
        probabilities = predictor.probabilities(self._files[1])
        return 100 * scores(probabilities, predictor.classes, self.parts.test.label)["accuracy"]

    def _scores(self, run: fb.Run) -> Scores:
        is_wrong, noise = self.parts.wrong, run.summary["noise"]
        found = {"accuracy": self._accuracy(run)}
        lines = pd.DataFrame(fb.audit(run).lines).query("corrected == ''")
        wrong, bins = is_wrong[lines.row], (lines.score * (SCORE_BINS - 1e-6)).astype(int)
        found["calibration"] = np.abs(np.bincount(bins, lines.score - wrong)).sum() / len(lines)
        if wrong.any():
            found["audit"] = metrics.roc_auc_score(wrong, lines.score)
        if noise["estimate"] is not None:
            found |= self._share_scores(noise)
        if (accuracy := run.figure("true_accuracy")) is not None:
            found["accuracy_error"] = abs(100 * accuracy - found["accuracy"])
        return found

    def _share_scores(self, noise: dict[str, float]) -> Scores:
        share = self.parts.wrong.mean()
        return {
            "error": 100 * abs(noise["estimate"] - share),
            "covered": float(noise["low"] <= share <= noise["high"]),
            "width": 100 * (noise["high"] - noise["low"]),
        }


WAYS: dict[str, Callable[[Trial], Scores]] = {
    way.__name__: way
    for way in (
        *(Trial.unchecked, Trial.drawn, Trial.random, Trial.cleanlab),
        *(Trial.shares, Trial.slips, Trial.halves, Trial.true),
    )
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:4])
    parser.add_argument("--method", default="Auto")
    parser.add_argument("--budget", type=int, default=200)
    parser.add_argument("--flip", choices=["even", "one_way", "column"])
    parser.add_argument("--cache", type=Path, default="runs/checks", help="Finished results.")


def measure(given: argparse.Namespace) -> pd.DataFrame:
    """Return a row for each set, seed and way of checking."""
    given.cache.mkdir(parents=True, exist_ok=True)
    rows = []
    for path in (found for top in given.sets for found in sets_under(top)):
        name = path.name.partition(".")[0]
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder:
                method, data = fb.Blueprint(given.method)(), parts(path, seed, given.flip)
                trial = Trial(data, method, seed, given.budget, Path(folder))
                for way in given.ways:
                    key = name, given.flip, given.method, given.budget, seed, way
                    file = given.cache / f"{'-'.join(map(str, key))}.json"
                    found = cached(file, partial(WAYS[way], trial))
                    rows.append({"set": name, "way": way, **found})
    return pd.DataFrame(rows)


def print_tables(table: pd.DataFrame) -> None:
    """Print accuracy by set and way, and then the other scores of each way as means over seeds."""
    if "accuracy" in table:
        trained = table.dropna(subset="accuracy").groupby(["set", "way"], sort=False)
        cells = trained.accuracy.apply(lambda seeds: f"{seeds.mean():.1f} ± {seeds.std():.1f}")
        print(cells.unstack(sort=False).to_string(), end="\n\n")
    means = table.groupby(["way", "set"], sort=False).mean()
    print(means.loc[table.way.unique()].round(3).to_string(), end="\n\n")
    print(means.groupby("way", sort=False).mean().round(3).to_string())
