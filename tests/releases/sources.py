"""Made-up data for the stored runs, in each format that fedbeat reads."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from openpyxl import Workbook
from PIL import ExifTags, Image

from tests.own import read_rows, write_patients, write_reviews, write_rows

SITES = ("north", "south", "east")
STUDY = """
classes: ["-1", "=ill"]
columns:
  dose: {type: number, range: [0, 300]}
  age: {type: number, range: [0, 120]}
  ward: {type: category, categories: [A, NA]}
"""


def write_sources():
    """Write every source into the working directory."""
    write_patients("patients.csv", count=120)
    patients = read_rows("patients.csv")
    write_by_site("{}.csv", patients)
    write_rows("anonymous.csv", [without(row, "id") for row in patients])
    write_rows("new.csv", [{"dose": dose, "age": "", "ward": "A"} for dose in range(90, 150, 5)])
    write_reviews("reviews.csv", count=30)
    write_notes("notes.csv")
    write_visits("visits.csv")
    write_by_site("visits-{}.csv", read_rows("visits.csv"))
    write_workbook("patients.xlsx", patients, {"share": "0.0%"})
    write_workbook("formats.xlsx", patients, {"literal": r"0.0\%", "padded": "0.0%_)"})
    write_json_records("patients.json", patients)
    write_parts(Path("by-part"), patients)
    write_shards(Path("by-shard"), patients)
    write_many_classes("classes.csv", "new-classes.csv")
    write_outcomes(patients)
    write_study(patients)
    write_pngs(Path("photos"))
    write_jpegs(Path("jpegs"))


def without(row, *columns):
    return {name: cell for name, cell in row.items() if name not in columns}


def write_by_site(pattern, rows):
    for site in SITES:
        write_rows(pattern.format(site), [row for row in rows if row["client"] == site])


def write_outcomes(patients):
    """A number with two slipped decimal points, a time to an event, and tags, all by the dose."""
    random, numbers, times, tags = np.random.default_rng(4), [], [], []
    for position, row in enumerate(patients):
        dose, slip = float(row["dose"]) / 100, 10 if position in (7, 50) else 1
        numbers.append({**row, "label": round(slip * random.normal(dose, 0.05), 3)})
        time, event = round(random.exponential(60 / dose**4), 1), int(position % 4 > 0)
        times.append({**without(row, "label"), "time": time, "event": event})
        names = ["high"] * (dose > 1.2) + ["isolated"] * (row["ward"] == "A")
        tags.append({**row, "label": "|".join(names)})
    for name, rows in (("number", numbers), ("survival", times), ("labels", tags)):
        write_rows(f"{name}.csv", rows)


def write_study(patients):
    """A schema, and a mapping for the one client whose doses are in another unit."""
    Path("study.yaml").write_text(STUDY)
    Path("mappings").mkdir()
    Path("mappings/east.yaml").write_text("columns:\n  dose: {scale: 1000}\n")
    in_grams = {"east": 1000}
    rows = [
        {**row, "dose": float(row["dose"]) / in_grams.get(row["client"], 1)} for row in patients
    ]
    write_rows("units.csv", rows)


def write_notes(path):
    """Texts in which each of twenty names occurs three times, and tells the label."""
    write_reviews(path, count=60)
    rows = read_rows(path)
    rows.sort(key=lambda row: row["label"])
    for number, row in enumerate(rows):
        row["text"] += f" doctor{chr(ord('a') + number // 3)}"
    write_rows(path, rows)


def write_visits(path):
    """Thirty patients with five visits each. Three diagnoses have one, two and six rows."""
    random, rows = np.random.default_rng(1), []
    for patient in range(30):
        is_ill, height = patient % 2, random.integers(150, 195)
        for _ in range(5):
            rows.append(
                {
                    "client": SITES[patient % 3],
                    "patient": f"K{patient:03}",
                    "height": height,
                    "pulse": round(70 + 12 * is_ill + random.normal(0, 8), 1),
                    "diagnosis": random.choice(["flu", "cold"]),
                    "label": ("well", "ill")[is_ill ^ (random.random() < 0.1)],
                }
            )
    rare = ["kuru", *["pinta"] * 2, *["yaws"] * 6]
    for row, diagnosis in zip(rows[3::16], rare, strict=False):
        row.update(diagnosis=diagnosis, label="ill")
    write_rows(path, rows)


def write_workbook(path, patients, percent_formats):
    """The label follows only from the cells in `percent_formats`, a number format by column."""
    book = Workbook()
    book.active.append(["Exported by the ward"])
    sheet = book.create_sheet("patients")
    sheet.append(["id", "client", "seen", "postcode", "label", *percent_formats])
    for number, row in enumerate(patients):
        seen, postcode = date(2024, 1, 1) + timedelta(number % 40), (1067, 20095)[number % 2]
        label = "ill" if row["label"] == "=ill" else "well"
        shares = [round(float(row["dose"]) / 400, 3)] * len(percent_formats)
        sheet.append([row["id"], row["client"], seen, postcode, label, *shares])
        cells = sheet[sheet.max_row]
        cells[3].number_format = "00000"
        for cell, number_format in zip(cells[5:], percent_formats.values(), strict=True):
            cell.number_format = number_format
    book.save(path)


def write_json_records(path, patients):
    records = [
        {
            **without(row, "dose", "age"),
            "vitals": {"dose": float(row["dose"]), "age": int(row["age"]) if row["age"] else None},
            "trace": [number % 7 / 2, number % 4],
            "smoker": number % 5 == 1,
            "seen": f"2024-03-{1 + number % 28:02}T10:30+01:00",
            "fee": f"${1000 + 35 * (number % 9):,}",
        }
        for number, row in enumerate(patients)
    ]
    Path(path).write_text(json.dumps(records))


def write_parts(folder, patients):
    for site in SITES:
        rows = [without(row, "client") for row in patients if row["client"] == site]
        (folder / site).mkdir(parents=True)
        write_rows(folder / site / "train.csv", rows[:30])
        write_rows(folder / site / "test.csv", rows[30:])


def write_shards(folder, patients):
    """One table in three files, named as Spark names them."""
    folder.mkdir()
    for shard in range(3):
        rows = [without(row, "client") for row in patients[shard::3]]
        write_rows(folder / f"part-{shard:05}-5f0c1a2e-c000.csv", rows)


def write_many_classes(path, new_path):
    """104 classes of five rows each, and four rows to predict."""
    random = np.random.default_rng(2)
    centres = random.normal(0, 3, (104, 4))
    rows = []
    for number in range(5 * len(centres)):
        label = number // 5
        features = random.normal(centres[label], 0.5).round(1)
        cells = dict(zip("abcd", features, strict=True))
        rows.append({"client": SITES[number % 2], **cells, "label": f"kind{label}"})
    write_rows(path, rows)
    write_rows(new_path, [without(row, "client", "label") for row in rows[::130]])


def write_pngs(folder):
    random = np.random.default_rng(0)
    for number in range(40):
        name, level = (("dark", 0), ("light", 150))[number % 2]
        path = folder / SITES[number % 4 // 2] / name / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(level, level + 100, (4, 4), dtype=np.uint8)).save(path)


def write_jpegs(folder):
    """Large enough to be decoded at a reduced size. Every third is turned by its EXIF tag."""
    random = np.random.default_rng(3)
    for number in range(24):
        name, level = (("dark", 0), ("light", 100))[number % 2]
        path = folder / SITES[number % 4 // 2] / name / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        patches = random.integers(level, level + 150, (3, 4, 3), dtype=np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 if number % 3 else 6
        Image.fromarray(patches).resize((96 + number, 72)).save(path, quality=40, exif=exif)
