from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.pipeline import load
from fedbeat.data.simulation.noise import CleanData
from fedbeat.data.source import Source
from tests.published import images

COUNT = 20_000
ROWS = torch.arange(COUNT)


@pytest.fixture(scope="module")
def clean():
    x = images(COUNT, 4, 4, 1)
    source = Source("toy", x, np.arange(COUNT) % 4, tuple("abcd"))
    shares = {str(number): rows for number, rows in enumerate(ROWS.split(200))}
    return CleanData(source, Arrays(torch.from_numpy(x)), shares, seed=0)


def confusion(clean, noisy):
    return (4 * clean.labels + noisy).bincount(minlength=16).view(4, 4) / (COUNT / 4)


@pytest.mark.parametrize(
    "noise",
    [
        *(fb.InstanceDependent(0.4), fb.Symmetric(0.4), fb.PairFlip(0.4), fb.ByClient()),
        *(
            fb.Confusable(0.4),
            fb.ClientRates("mixed"),
            fb.ClientRates("predicted", noisy_share=0.1),
        ),
    ],
)
def test_labels_are_drawn_from_the_transition_that_is_reported(clean, noise):
    rows = noise.transition(clean)(ROWS, clean.labels)
    torch.testing.assert_close(rows.sum(1), torch.ones(COUNT))
    expected = torch.stack([rows[clean.labels == label].mean(0) for label in range(4)])
    torch.testing.assert_close(
        confusion(clean, noise.corrupt(clean)[0]), expected, atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("noise", "last_row"),
    [
        (fb.Symmetric(0.3), [0.1, 0.1, 0.1, 0.7]),
        (fb.PairFlip(0.3), [0.3, 0, 0, 0.7]),
        (fb.Symmetric(0), [0, 0, 0, 1.0]),
    ],
)
def test_class_level_noise_has_its_matrix(clean, noise, last_row):
    assert confusion(clean, noise.corrupt(clean)[0])[3].tolist() == pytest.approx(
        last_row, abs=0.02
    )


@pytest.mark.parametrize(("rate", "limit"), [(0.3, 1.0), (0.5, 1.0), (0.5, 0.6)])
def test_instance_dependent_flip_rates_follow_a_truncated_normal(clean, rate, limit):
    rows = fb.InstanceDependent(rate, limit).transition(clean)(ROWS, clean.labels)
    flip_rates = 1 - rows[ROWS, clean.labels]
    expected = scipy.stats.truncnorm(-rate / 0.1, (limit - rate) / 0.1, rate, 0.1)
    assert scipy.stats.kstest(flip_rates, expected.cdf).statistic < 0.015


def test_the_image_decides_where_its_label_flips_at_every_client(clean):
    twins = Arrays(clean.inputs.values[ROWS % 400])
    transition = fb.InstanceDependent().transition(CleanData(clean.source, twins, clean.shares, 0))
    wrong = transition(ROWS, clean.labels).index_put_((ROWS, clean.labels), torch.tensor(0.0))
    share, target = (wrong / wrong.sum(1, keepdim=True)).max(1)
    assert target[:400].equal(target[400:800])
    assert len(target[clean.labels == 0].unique()) > 1
    assert share.mean() > 0.99


def test_noise_by_client_leaves_some_clients_clean(clean):
    wrong = (fb.ByClient(0.6, 0.5).corrupt(clean)[0] != clean.labels).float().view(100, 200).mean(1)
    assert (wrong > 0).float().mean() == pytest.approx(0.6, abs=0.12)
    assert wrong[wrong > 0].mean() == pytest.approx(0.75 * 0.75, abs=0.04)


def held_labels(population):
    return population.pooled.labels[population.pooled.rows.argsort()].tolist()


def test_given_labels_come_from_a_field():
    np.savez("d.npz", x=np.eye(4), y=list("aabb"), crowd=list("abbb"))
    population = load(fb.FederatedData("d.npz", clients=1, holdout=0, noise=fb.Given("crowd")), 0)
    assert held_labels(population) == [0, 1, 1, 1]
    assert population.profile()["noise_rate"] == 0.25


def test_given_labels_come_from_a_file_like_cifar10ns_and_must_line_up():
    true, worse = np.array([0, 0, 1, 1]), np.array([1, 0, 1, 0])
    torch.save({"clean_label": true, "worse_label": worse}, "human.pt")
    data = fb.FederatedData("d.npz", clients=2, holdout=0, noise=fb.Given(path="human.pt"))
    np.savez("d.npz", x=np.eye(4), y=true)
    assert held_labels(load(data, 0)) == [1, 0, 1, 0]
    np.savez("d.npz", x=np.eye(4), y=true[::-1])
    with pytest.raises(fb.UserError, match="do not line up"):
        load(data, 0)


@pytest.mark.parametrize(
    "content",
    [
        "Crowd\ndog\ncat\ndog\ndog\n",
        "crowd;clean_label\r\n1;0\r\n0.0;0\r\n1;1\r\n1;1\r\n",
        "id,crowd\nz,cat\nd,dog\nb,cat\nc,dog\na,dog\n",
        "crowd\n1.000e+00\n0.000e+00\n1.000e+00\n1.000e+00\n",
        {"crowd": [1, 0, 1, 1]},
        {"crowd": [["dog"], ["cat"], ["dog"], ["dog"]], "clean_label": ["cat"] * 2 + ["dog"] * 2},
    ],
)
def test_given_labels_come_from_a_table_or_an_archive(content):
    np.savez("d.npz", x=np.eye(4), y=["cat", "cat", "dog", "dog"], id=list("abcd"))
    path = "crowd.csv" if isinstance(content, str) else "crowd.npz"
    Path(path).write_text(content) if isinstance(content, str) else np.savez(path, **content)
    data = fb.FederatedData("d.npz", clients=1, holdout=0, noise=fb.Given("crowd", path))
    assert held_labels(load(data, 0)) == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("crowd\ndog\ncat\n\ndog\n", "one label for each of 4 rows"),
        ("crowd\ndog\ncow\ndog\ndog\n", "first for row 1 of d.npz. The classes are: cat, dog"),
        ("id,crowd\na,dog\nb,cat\nc,dog\nz,dog\n", r"no label for 1 ids, such as \['d'\]"),
        ("id,crowd\na,dog\nb,cat\nc,dog\nd,dog\nd,cat\n", "one id in several rows"),
    ],
)
def test_a_table_of_labels_that_does_not_fit_is_refused(content, message):
    np.savez("d.npz", x=np.eye(4), y=["cat", "cat", "dog", "dog"], id=list("abcd"))
    Path("crowd.csv").write_text(content)
    with pytest.raises(fb.UserError, match=message):
        load(fb.FederatedData("d.npz", clients=1, noise=fb.Given("crowd", "crowd.csv")), 0)


def test_clients_take_a_list_of_given_labels_in_turn():
    columns = {"y": [0, 1] * 3, "ones": [1] * 6, "zeros": [0] * 6, "client": list("aabbcc")}
    np.savez("d.npz", x=np.eye(6), **columns)
    data = fb.FederatedData("d.npz", holdout=0, noise=fb.Given(["ones", "zeros"]))
    assert held_labels(load(data, 0)) == [1, 1, 0, 0, 1, 1]


def test_a_label_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, ("marker", "w")

    torch.save({"worse_label": Trap()}, "human.pt")
    with pytest.raises(fb.UserError, match="not a dict of integer arrays"):
        load(fb.FederatedData("digits", noise=fb.Given(path="human.pt")), 0)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("rate", [0, 0.2, 1])
def test_confusable_gives_the_samples_nearest_a_border_the_class_across_it(rate):
    angles = torch.arange(3000) * 2 * torch.pi / 3000
    x, y = torch.stack([angles.cos(), angles.sin()], 1), np.arange(3000) // 1000
    source, rows = Source("ring", x.numpy(), y, tuple("abc")), torch.arange(3000)
    noisy = fb.Confusable(rate).corrupt(CleanData(source, Arrays(x), {"0": rows}, seed=0))[0]
    is_wrong, place = noisy != torch.from_numpy(y), rows % 1000
    assert is_wrong.sum() == rate * 3000
    if 0 < rate < 1:
        assert not is_wrong[(place > 150) & (place < 850)].any()
        assert (noisy == (torch.from_numpy(y) + torch.where(place < 500, -1, 1)) % 3)[
            is_wrong
        ].all()
