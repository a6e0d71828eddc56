"""Made-up patients at four hospitals, with the columns of the heart disease data."""

import numpy as np
import pandas as pd

SIZES = {"cleveland": 90, "hungarian": 90, "va": 60, "switzerland": 12}


def patients(count, random, sicker=0.0):
    rows = pd.DataFrame(
        {"age": random.integers(30, 75, count), "sex": random.integers(2, size=count)}
    )
    rows["thalach"] = random.normal(140, 20, count).round()
    rows["chol"] = random.normal(240, 40, count).round()
    rows["cp"] = random.choice(["typical", "atypical", "none"], count)
    risk = (140 - rows.thalach) / 10 + (rows.cp == "none") + sicker + random.logistic(size=count)
    return rows.assign(label=np.where(risk > 0, "yes", "no"))


def write_hospitals(folder, scale=1, seed=0):
    """A file for each. Those of `va` are far sicker than their columns show."""
    random = np.random.default_rng(seed)
    folder.mkdir()
    for name, count in SIZES.items():
        rows = patients(scale * count, random, 4 * (name == "va"))
        rows.insert(0, "id", [f"{name[0]}{seed}-{at}" for at in range(len(rows))])
        rows.to_csv(folder / f"{name}.csv", index=False)
