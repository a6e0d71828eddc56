"""Write the README's files: made-up patients to train on, and new ones to predict."""

import csv
import math
import random
import sys
from pathlib import Path
from typing import Any

Patient = dict[str, Any]

WRONG_SHARE = 0.08


def make_patient(chance: random.Random, number: int) -> Patient:
    dose, age = round(chance.gauss(120, 20), 2), chance.randint(20, 80)
    ward = chance.choice("ABC")
    risk = (dose - 120) / 7 + (age - 50) / 15 + {"A": -1, "B": 0, "C": 1}[ward]
    is_ill = chance.random() < 1 / (1 + math.exp(-risk))
    is_mislabelled = chance.random() < WRONG_SHARE
    return {
        "id": f"P{number:03}",
        "client": chance.choice(["north", "south", "east"]),
        "dose": dose,
        "age": age,
        "ward": ward,
        "label": "yes" if is_ill != is_mislabelled else "no",
    }


def write_table(path: Path, patients: list[Patient], columns: list[str]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(patients)


def main() -> None:
    training, new = Path("patients.csv"), Path("new.csv")
    if training.exists() or new.exists():
        sys.exit(f"This would replace {training} or {new}. Run it in another folder.")
    chance = random.Random(0)
    patients = [make_patient(chance, number) for number in range(1, 611)]
    write_table(training, patients[:600], list(patients[0]))
    write_table(new, patients[600:], ["id", "dose", "age", "ward"])
    print(f"Wrote {training} and {new}")


if __name__ == "__main__":
    main()
