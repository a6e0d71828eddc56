"""Folders as they come from Hugging Face, Kaggle and sites, their labels, and the limits."""

import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fedbeat as fb
from fedbeat.data.inputs import images
from fedbeat.data.pipeline import load
from fedbeat.data.readers import limits
from fedbeat.data.readers.dispatch import read

SHADES = {"dark": 10, "light": 200}
SAMPLES = [(name, number) for number, name in enumerate([*SHADES] * 2)]


def write_images(pattern):
    for name, number in SAMPLES:
        path = Path("set", pattern.format(name=name, number=number))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), SHADES[name] + number).save(path)


def write_table(path, header, pattern):
    Path("set", path).parent.mkdir(parents=True, exist_ok=True)
    rows = (pattern.format(name=name, number=number) for name, number in SAMPLES)
    Path("set", path).write_text("\n".join([header, *rows]))


def load_population(source="set", **options):
    return load(fb.FederatedData(source, clients=1, holdout=0, **options), 0)


NAMED = ("file_name,label", "{number}.png,{name}")
LAYOUTS = {
    "flat": (["{number}.png"], [("metadata.csv", *NAMED)], 1, 0),
    "batches": (["b{number}/x.png"], [("metadata.csv", NAMED[0], "b{number}/x.png,{name}")], 1, 0),
    "a table in each part": (
        ["train/{number}.png", "test/{number}.png"],
        [("train/metadata.csv", *NAMED), ("test/metadata.csv", *NAMED)],
        *(1, 4),
    ),
    "ids": (
        ["train/0{number}.png", "test/0{number}.png"],
        [("labels.csv", "id,label", "0{number},{name}")],
        *(1, 0),
    ),
    "a folder beside its table": (["train_images/{number}.png"], [("train.csv", *NAMED)], 1, 0),
    "other names": ([f"{p}_set/{{name}}/{{number}}.png" for p in ("training", "test")], [], 1, 4),
    "a prefix": ([f"seg_{p}/{{name}}/{{number}}.png" for p in ("train", "val")], [], 1, 4),
    "a test part without labels": (["train/{name}/{number}.png", "test/{number}.png"], [], 1, 0),
    "the same in a wrapper": (["all/train/{name}/{number}.png", "all/test/{number}.png"], [], 1, 0),
    "unknown test images": (["train/{name}/{number}.png", "test/unknown/{number}.png"], [], 1, 0),
    "a table of any name": (["img/{number}.png"], [("truth.csv", *NAMED)], 1, 0),
    "images in each class": (["train/{name}/images/{number}.png"], [], 1, 0),
    "parts at each site": (
        [f"{site}/{p}/{{name}}/{{number}}.png" for site in "ab" for p in ("train", "test")],
        *([], 2, 8),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_of_images_gives_its_classes_clients_and_parts(layout):
    patterns, tables, clients, tested = LAYOUTS[layout]
    for pattern in patterns:
        write_images(pattern)
    for arguments in tables:
        write_table(*arguments)
    population = load_population()
    assert (len(population.clients), len(population.test or ())) == (clients, tested)
    assert (population.classes, len(population.pooled)) == (("dark", "light"), 4 * clients)
    ((x, labels),) = population.pooled.batches(99)
    assert (x[:, 0, 0, 0] > 100).tolist() == labels.bool().tolist()


@pytest.mark.parametrize("pattern", ["{}/{}.csv", "{}_{}.csv", "{1}/{0}.csv"])
def test_each_sites_tables_are_in_parts(pattern, caplog):
    for site in ("north", "south"):
        for part in ("train", "valid", "test"):
            write_table(pattern.format(site, part), "x,label", "{number}.5,{name}")
    population = load_population()
    assert (list(population.clients), len(population.test)) == (["north", "south"], 8)
    assert "validation part of set is not used" in caplog.text
    assert "8 of 8 test samples are also in the training data" in caplog.text


def test_a_table_beside_images_with_another_label_column_is_pointed_to():
    write_images("train/{number}.png")
    write_table("labels.csv", "id,breed", "{number},{name}")
    with pytest.raises(fb.UserError, match=r"--data\.label_column"):
        load_population()
    assert load_population(label_column="breed").classes == ("dark", "light")


def test_a_test_table_may_lack_labels_or_spell_them_otherwise(caplog):
    write_table("train.csv", "x,label", "{number}.5,{name}")
    write_table("test.csv", "x", "{number}.5")
    write_table("sample_submission.csv", "label", "{name}")
    assert load_population().test is None and "has no labels" in caplog.text
    write_table("test.csv", "x,label", "{number}.5,{name}.")
    assert load_population().test.labels.tolist() == [0, 1, 0, 1]


def load_labels(cells, **options):
    pd.DataFrame({"x": np.arange(len(cells)) + 0.5, "label": cells}).to_csv("d.csv", index=False)
    return load_population("d.csv", **options)


def test_markers_for_no_label_are_skipped_and_counted(caplog):
    assert load_labels(["0", "1", "NA", "NaN", "?"]).classes == ("0", "1")
    assert "3 rows whose label says that there is none" in caplog.text
    assert load_labels(["None", "mild", "Unlabeled"]).classes == ("None", "mild")
    assert load_labels(["a", "?"], classes=["a", "?"]).classes == ("a", "?")
    about = '{"info": {"features": {"label": {"names": ["bad", "good"]}}}}'
    columns = {"x": [0.5, 1.5, 2.5], "label": [0, -1, 1]}
    pq.write_table(pa.table(columns, metadata={"huggingface": about}), "d.parquet")
    assert load_population("d.parquet").classes == ("bad", "good")


def test_merged_spellings_are_named_among_fractions(caplog):
    assert load_labels(["250", "250.0", "250.01"]).classes == ("250", "250.01")
    assert "one class, though others have fractions: line 2 of d.csv, line 3" in caplog.text


@pytest.mark.parametrize("cell", ['{"choices": ["a", "b"]}', "['a', 'b']", "a|b", "b, a"])
def test_several_labels_are_refused_and_the_advice_works(cell):
    with pytest.raises(fb.UserError, match=r"line 4 of d\.csv has several labels.*--data\.classes"):
        load_labels(["a", "b", cell])
    assert len(load_labels(["a", "b", cell], classes=["a", "b"]).pooled) == 2


def test_a_quantity_is_a_number_but_many_numbered_classes_are_not():
    for values in (np.arange(30) * 0.7, np.arange(30) ** 3, [f"${n**3:,}" for n in range(30)]):
        assert load_labels(values).source.target == "number"
    assert len(load_labels(np.arange(30)).classes) == 30


def test_a_file_that_expands_too_far_or_is_too_wide_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2**20)
    Path("d.csv.gz").write_bytes(gzip.compress(b"label,x\n" + b"a,1\n" * 2**19))
    np.savez_compressed("d.npz", x=np.zeros((2**18, 2)))
    pq.write_table(pa.table({"text": ["a" * 10_000] * 200}), "d.parquet")
    pd.DataFrame({"text": [f"{n}" + "a" * 10_000 for n in range(200)]}).to_excel("d.xlsx")
    for name in ("d.csv.gz", "d.npz", "d.parquet", "d.xlsx"):
        with pytest.raises(fb.UserError, match="expands to more than"):
            read(name)
    monkeypatch.setattr(limits, "MAX_COLUMNS", 10_000)
    Path("d.csv").write_text(",".join(f"c{n}" for n in range(10_001)) + "\n1")
    Path("d.jsonl").write_text("\n".join(f'{{"c{n}": 1}}' for n in range(10_001)))
    for name in ("d.csv", "d.jsonl"):
        with pytest.raises(fb.UserError, match="10,001 columns"):
            read(name)


@pytest.mark.parametrize(("kind", "largest"), [("JPEG", 100 * 75), ("PNG", 40_000)])
def test_a_large_image_is_decoded_small_and_looks_the_same(monkeypatch, kind, largest):
    monkeypatch.setattr(images, "MAX_PIXELS_PER_THREAD", 10_000)
    exif, file, sizes, convert = Image.Exif(), io.BytesIO(), [], images.as_pixels
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((800, 600)).convert("RGB").save(file, kind, exif=exif)
    monkeypatch.setattr(images, "as_pixels", lambda i, s: sizes.append(i.size) or convert(i, s))
    whole, small = (
        images.ImageFiles([file.getvalue()], str).decode((3, 16, 16), resampling)[0]
        for resampling in (images.Resampling(None, None), images.Resampling(max_pixels=40_000))
    )
    assert sizes[0] == (800, 600) and np.prod(sizes[1]) <= largest
    np.testing.assert_allclose(small.astype(int), whole, atol=3)
