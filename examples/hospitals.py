"""Write the tutorial's files: made-up patients, as four hospitals might export them."""

import csv
import math
import random
from pathlib import Path
from typing import Any

Patient = dict[str, Any]

# Each hospital's number of patients, and their mean age.
HOSPITALS = {"north": (260, 52), "south": (240, 55), "east": (120, 66), "west": (180, 58)}
MG_PER_MMOL = 38.67
WRONG_SHARE = 0.08


def make_patient(chance: random.Random, mean_age: int) -> Patient:
    age = round(chance.gauss(mean_age, 8))
    sex, pain = chance.choice("FMM"), chance.choice([1, 2, 2, 3, 3, 4, 4, 4])
    cholesterol, pulse = round(chance.gauss(240, 40)), round(chance.gauss(200 - age, 18))
    risk = (age - 56) / 12 + (145 - pulse) / 12 + (cholesterol - 240) / 60
    risk += 2 * (pain == 4) + (sex == "M") - 1.5
    is_ill = chance.random() < 1 / (1 + math.exp(-1.5 * risk))
    is_mislabelled = chance.random() < WRONG_SHARE
    label = "yes" if is_ill != is_mislabelled else "no"
    measurements = {"pain": pain, "cholesterol": cholesterol, "pulse": pulse}
    return {"age": age, "sex": sex, **measurements, "label": label}


def as_exported(patient: Patient, hospital: str) -> Patient:
    """Return a patient with the hospital's own names, units and codes."""
    if hospital == "south":
        patient["pain"] -= 1
        patient["cholesterol"] = round(patient["cholesterol"] / MG_PER_MMOL, 2)
    elif hospital == "east":
        del patient["cholesterol"]
        patient["sex"] = {"F": "female", "M": "male"}[patient["sex"]]
    elif hospital == "west":
        patient["max_pulse"] = patient.pop("pulse")
        patient["label"] = int(patient["label"] == "yes")
    return patient


def main() -> None:
    chance, folder = random.Random(0), Path("hospitals")
    folder.mkdir()
    for hospital, (count, mean_age) in HOSPITALS.items():
        patients = [as_exported(make_patient(chance, mean_age), hospital) for _ in range(count)]
        with (folder / f"{hospital}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", *patients[0]])
            for number, patient in enumerate(patients, 1):
                writer.writerow([f"{hospital[0].upper()}{number:03}", *patient.values()])


if __name__ == "__main__":
    main()
