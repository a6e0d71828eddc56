import numpy as np
import pytest
from torchvision import datasets

import fedbeat as fb
from fedbeat.data.inputs.images import Resampling
from fedbeat.data.preparing import decode_images, image_shape
from fedbeat.data.readers.dispatch import read
from tests.published import images, write_idx, write_parquet, write_set


@pytest.mark.parametrize(
    ("name", "first_class"),
    [
        ("cifar10", "thing 0"),
        ("cifar100", "thing 0"),
        ("svhn", "0"),
        ("mnist", "0"),
        ("fashion_mnist", "T-shirt/top"),
        ("emnist", "0"),
        ("emnist_letters", "a"),
    ],
)
@pytest.mark.parametrize("train", [True, False])
def test_a_named_set_is_read_upright_from_its_published_files(
    name, first_class, train, tmp_path, monkeypatch
):
    x, y = write_set(name, tmp_path, monkeypatch)
    source = read(name, str(tmp_path), part="train" if train else "test")
    np.testing.assert_array_equal(source.x, x, strict=True)
    np.testing.assert_array_equal(source.y, y)
    assert source.classes[0] == first_class


def test_idx_files_may_lie_in_the_root_as_they_were_downloaded(tmp_path):
    x = images(5, 28, 28)
    write_idx(tmp_path, "train", x, np.arange(5), compress=True)
    np.testing.assert_array_equal(read("Fashion-MNIST", str(tmp_path)).x[..., 0], x)


def test_a_failed_download_says_how_to_use_files_on_disk(tmp_path, monkeypatch):
    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    with pytest.raises(fb.UserError, match=r"(?s)no route.*--data\.root"):
        read("cifar10", str(tmp_path))


def test_the_digits_come_in_a_training_and_a_test_part():
    assert (len(read("digits")), len(read("digits", part="test"))) == (1437, 360)


def test_parquet_gives_pixels_class_names_and_fields(tmp_path):
    x = images(3, 6, 5, 3)
    write_parquet(tmp_path / "train-0.parquet", x[:2], [2, 0], list("xyz"), Client=["a", "b"])
    write_parquet(tmp_path / "train-1.parquet", x[2:], [1], list("xyz"), Client=["a"])
    source = read(str(tmp_path))
    np.testing.assert_array_equal(
        decode_images(source, image_shape(source, None, None), Resampling())[0].x, x
    )
    assert [source.classes[label] for label in source.y] == ["z", "x", "y"]
    assert source.fields["client"].tolist() == ["a", "b", "a"]
    assert not read(str(tmp_path)).other_parts


def test_parquet_may_have_gaps_and_images_of_mixed_sizes(tmp_path):
    write_parquet(tmp_path / "d.parquet", [*images(2, 4, 4), *images(1, 5, 5)], [0, None, 1])
    source = read("d.parquet")
    assert (source.y.tolist(), image_shape(source, None, None)) == ([0, -1, 1], (1, 64, 64))
    assert source.notices == ("Skipped, no label: row 1 of d.parquet.",)


@pytest.mark.parametrize(
    "y", [np.array([200, 3], np.uint8), [200.0, 3.0], [[200], [3]], [" 200", "3.0"], [b"200", b"3"]]
)
def test_npz_labels_mean_the_same_however_they_are_stored(y):
    np.savez("d.npz", X=images(2, 4, 4), Y=y)
    source = read("d.npz")
    assert (source.classes, source.y.tolist(), source.y.dtype) == (("3", "200"), [1, 0], np.int64)
    assert source.x.shape == (2, 4, 4, 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.eye(2)}, "needs an array named x. It has: images"),
        ({"x": np.eye(2), "y": [0]}, "one value for each of 2 rows"),
        ({"x": np.eye(2), "y": np.eye(2)}, "one value for each of 2 rows"),
        ({"x": np.eye(2), "y": [0, np.nan]}, r"y in d\.npz holds NaN"),
        ({"x": [[0], [np.inf]]}, r"among them \[1\]"),
        ({"x": images(2, 3, 8, 8)}, "channels-first"),
        ({"x": np.array([{}, {}])}, "not Python objects"),
        ({"x": np.empty((0, 3))}, "is empty"),
    ],
)
def test_a_faulty_npz_is_explained(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(fb.UserError, match=message):
        read("d.npz")


@pytest.mark.parametrize("name", ["d.npz", "d.parquet", "d.csv", "d.csv.gz", "d.docx"])
def test_a_file_that_is_not_what_its_name_says_is_explained(tmp_path, name):
    (tmp_path / name).write_text("nonsense")
    with pytest.raises(fb.UserError, match=name):
        read(name)
