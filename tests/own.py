"""Small data sets as a team would have them."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

WORDS = {"good": ["fine", "great", "nice"], "bad": ["awful", "poor", "sad"]}


def write_photos(folder, clients=("",)):
    """Six dark and six light images for each client, of mixed sizes and modes."""
    random, files = np.random.default_rng(0), []
    for client in clients:
        for name, level in (("dark", 0), ("light", 150)):
            for number in range(6):
                shape = (10 + number, 14, 3) if number % 2 else (12, 9)
                files.append(Path(folder, client, name, f"{number}.png"))
                files[-1].parent.mkdir(parents=True, exist_ok=True)
                pixels = random.integers(level, level + 100, shape, dtype=np.uint8)
                Image.fromarray(pixels).save(files[-1])
    return files


def write_reviews(path, count=60):
    random = np.random.default_rng(0)
    labels = random.choice(list(WORDS), count)
    texts = [" ".join(random.choice(WORDS[label], random.integers(1, 5))) for label in labels]
    write_rows(path, [{"text": t, "label": c} for t, c in zip(texts, labels, strict=True)])


def write_patients(path, count=240, classes=("=ill", "-1")):
    """The class follows from `dose`. Every twelfth label is wrong. Returns the true ones."""
    random = np.random.default_rng(0)
    true = random.integers(2, size=count)
    rows = [
        {
            "id": f"P{row}",
            "client": ("north", "south", "east")[row % 3],
            "dose": round(100 + 40 * label + random.normal(0, 3), 2),
            "age": random.integers(20, 60) if row % 5 else "",
            "ward": random.choice(["A", "NA"]),
            "label": classes[label ^ (row % 12 == 0)],
        }
        for row, label in enumerate(true)
    ]
    write_rows(path, rows)
    return [classes[label] for label in true]


def write_rows(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))
