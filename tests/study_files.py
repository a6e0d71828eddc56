"""Small files of sites that differ, and the mappings that a message suggests for them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd


def clinic(seed, count=80):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": random.normal(55, 9, count).round()})
    rows["sex"] = random.choice(["F", "M"], count)
    rows["chol"] = random.normal(220, 35, count).round()
    rows["pulse"] = random.normal(78, 9, count).round()
    rows["pain"] = random.integers(1, 5, count)
    return rows.assign(label=np.where(rows.chol > 220, "yes", "no"))


def write_clinics(folder="clinics", **changes):
    """Write a file for each name. A change is a function of its table, or None."""
    Path(folder).mkdir(exist_ok=True)
    for seed, (name, change) in enumerate(changes.items()):
        rows = clinic(seed)
        (change(rows) if change else rows).to_csv(f"{folder}/{name}.csv", index=False)
    return folder


def write_mapping(path, *lines):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("columns:\n" + "".join(f"  {line}\n" for line in lines))
    return path


def paste_mappings(message):
    """Save each mapping in a message under the name above it, and return the names."""
    blocks = re.findall(r"^# (\S+\.yaml)\n(columns:\n(?:  .*\n?)+)", str(message), re.MULTILINE)
    for path, content in blocks:
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(content)
    return [path for path, _ in blocks]
