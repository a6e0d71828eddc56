"""Encoding photos and short texts, beside a plain loop with timm or sentence-transformers.

    python -m benchmarks.encoders TEXTS.csv

Each contestant goes from the files to the features in a new process, with its defaults and an empty
cache. The time is that on the clock, after the imports and with the loading of the model.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images

from benchmarks.tables import print_table, ratio
from benchmarks.timing import clock, in_turns, typical
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load

BATCH, PHOTOS, HEIGHT, WIDTH = 32, 192, 3000, 4000


def ours(source: Path, name: str) -> Callable[[], object]:
    def encode() -> None:
        with tempfile.TemporaryDirectory() as root:
            load(FederatedData(source, encoder=name, root=root), seed=0)

    logging.disable(logging.WARNING)
    return encode


def with_timm(source: Path, name: str) -> Callable[[], object]:
    @torch.no_grad()
    def encode() -> None:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        files = sorted(source.glob("*/*.jpg"))
        for start in range(0, len(files), BATCH):
            photos = (Image.open(each).convert("RGB") for each in files[start : start + BATCH])
            model(torch.stack([prepare(each) for each in photos]))

    return encode


def with_sentence_transformers(source: Path, name: str) -> Callable[[], object]:
    return lambda: SentenceTransformer(name).encode(pd.read_csv(source).text.tolist())


def write_photos(folder: Path) -> None:
    """Mosaics of scikit-learn's two photos, so that they hold as much detail as a camera's."""
    for number in range(PHOTOS):
        tile = np.roll(load_sample_images().images[number % 2], 3 * number, 1)
        (own := folder / f"class {number % 2}").mkdir(exist_ok=True)
        mosaic = np.tile(tile, (8, 7, 1))[:HEIGHT, :WIDTH]
        Image.fromarray(mosaic).save(own / f"{number}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="With the columns `text` and `label`.")
    parser.add_argument("--for_images", nargs="*", default=["timm/resnet18.a1_in1k"])
    parser.add_argument(
        "--for_texts", nargs="*", default=["sentence-transformers/all-MiniLM-L6-v2"]
    )
    parser.add_argument("--repeats", type=int, default=3)
    given, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        if given.for_images:
            write_photos(Path(folder))
        jobs = [
            *((with_timm, Path(folder), name) for name in given.for_images),
            *((with_sentence_transformers, given.texts, name) for name in given.for_texts),
        ]
        for plain, source, name in jobs:
            own, theirs = in_turns([partial(f, source, name) for f in (ours, plain)], given.repeats)
            rows[name] = [typical(own, clock), typical(theirs, clock), ratio(theirs, own, clock)]
    print_table(["fedbeat, s", "Plain loop", "Times as fast"], rows)


if __name__ == "__main__":
    main()
