from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import fedbeat as fb
from fedbeat.data.inputs import batches as inputs
from fedbeat.data.inputs.images import as_pixels
from fedbeat.data.pipeline import load
from tests.own import write_photos
from tests.runs import assert_same_weights, fit

SHORT = fb.FedAvg(fb.Plan(rounds=1))


def test_folders_give_clients_and_classes_and_every_stray_file_is_named(caplog):
    write_photos("photos", ["north", "south"])
    for name in (".DS_Store", "north/dark/._0.png", "north/dark/notes.txt", "south/dark/bad.png"):
        Path("photos", name).write_text("x")
    whole = Path("photos/south/dark/0.png").read_bytes()
    Path("photos/south/dark/cut.png").write_bytes(whole[: len(whole) // 2])
    Image.new("L", (5, 5)).save("photos/cover.png")
    population = load(fb.FederatedData("photos", holdout=0), 0)
    assert population.classes == ("dark", "light")
    assert {name: len(client.train) for name, client in population.clients.items()} == {
        "north": 12,
        "south": 12,
    }
    assert population.pooled.inputs.shape == (3, 64, 64)
    for name in (".DS_Store", "._0.png", "notes.txt", "bad.png", "cut.png", "cover.png"):
        assert name in caplog.text


def test_train_and_test_folders_are_parts_but_a_class_may_be_called_train(caplog):
    write_photos("set", ["train", "val", "test"])
    Image.new("L", (5, 5)).save("set/train/preview.png")
    assert len(load(fb.FederatedData("set", clients=2), 0).test) == 12
    assert "validation part of set is not used" in caplog.text
    Path("set/train/dark").rename("set/train/train")
    Path("set/train/light").rename("set/train/test")
    with pytest.raises(fb.UserError, match=r"--data\.classes '\[test, train\]'"):
        load(fb.FederatedData("set/train"), 0)
    population = load(fb.FederatedData("set/train", clients=2, classes=["test", "train"]), 0)
    assert (population.classes, population.test) == (("test", "train"), None)


def test_an_image_is_turned_upright():
    upright = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    np.testing.assert_array_equal(as_pixels(Image.open("turned.png"), (1, 2, 3))[..., 0], upright)


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("I;16", 128 * 257, [128] * 3),
        ("I;16", 4095, [255] * 3),
        ("F", 0.2, [51] * 3),
        ("RGBA", (9, 9, 9, 0), [255] * 3),
        ("CMYK", (0, 255, 255, 0), [255, 0, 0]),
        ("1", 1, [255] * 3),
    ],
)
def test_every_mode_keeps_its_colour(mode, colour, expected):
    assert as_pixels(Image.new(mode, (4, 4), colour), (3, 1, 1)).tolist() == [[expected]]


def test_an_image_past_the_limit_is_refused_by_its_header():
    write_photos("photos")
    Image.new("1", (13_000, 13_000)).save("photos/dark/huge.png")
    with pytest.raises(fb.UserError, match=r"huge\.png has more than 150,000,000 pixels"):
        load(fb.FederatedData("photos"), 0)


def test_images_read_from_disk_train_as_those_in_memory(monkeypatch):
    files = write_photos("photos")
    Path("list.csv").write_text("Photo;Label\n" + "".join(f"{f};{f.parent.name}\n" for f in files))
    first = fit(SHORT, fb.FederatedData("photos", clients=2, image_size=8))
    monkeypatch.setattr(inputs, "MAX_BYTES_IN_MEMORY", 100)
    data = fb.FederatedData("list.csv", clients=2, image_size=8)
    assert isinstance(load(data, 0).pooled.inputs, inputs.LazyInputs)
    assert_same_weights(first, fit(SHORT, data))


@pytest.mark.parametrize("limit", [100, 2**30])
def test_a_dataset_and_a_data_module_train_as_their_arrays_do(limit, monkeypatch):
    x, y = torch.rand(20, 3, 6, 6), torch.arange(20) % 2
    np.savez("d.npz", x=x.permute(0, 2, 3, 1), y=y)

    class Module(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(x, y))

        test_dataloader = train_dataloader

    first = fit(SHORT, fb.FederatedData("d.npz", "d.npz", clients=2))
    monkeypatch.setattr(inputs, "MAX_BYTES_IN_MEMORY", limit)
    assert_same_weights(first, fit(SHORT, fb.FederatedData(TensorDataset(x, y), clients=2)))
    assert fit(SHORT, Module()).summary["finished"]
    run = fit(SHORT, fb.FederatedData(Module(), clients=2))
    assert run.test_accuracy == first.test_accuracy
    with pytest.raises(fb.UserError, match="Python object"):
        fb.audit(run)
    assert len(fb.audit(run, Module()).rows) == 20
