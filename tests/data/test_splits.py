import numpy as np
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.data.simulation.splits import Pool
from fedbeat.data.source import Source


def share(split, counts, clients, size=None, seed=0, **fields):
    labels = np.repeat(np.arange(len(counts)), counts)
    classes = tuple(map(str, range(len(counts))))
    source = Source("toy", np.zeros((len(labels), 1)), labels, classes, fields)
    pool = Pool(source, np.arange(len(labels)), clients, size, np.random.default_rng(seed))
    shares = split.share(pool)
    by_class = [np.bincount(labels[rows], minlength=len(counts)) for rows in shares.values()]
    return shares, np.array(by_class)


@pytest.mark.parametrize(
    "split", [fb.IID(), fb.Dirichlet(1e-4), fb.Dirichlet(0.01), fb.Dirichlet(5)]
)
def test_every_sample_is_given_out_once_to_clients_of_equal_size(split):
    for seed in range(30):
        random = np.random.default_rng(seed)
        counts = [*random.integers(0, 40, size=random.integers(1, 12)), 3]
        clients = random.integers(1, sum(counts) + 1)
        shares, by_class = share(split, counts, clients, seed=seed)
        assert sorted(np.concatenate(list(shares.values()))) == list(range(sum(counts)))
        assert len(shares) == clients
        assert np.ptp(by_class.sum(1)) <= 1


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_class_shares_have_the_variance_of_the_distribution(alpha):
    _, by_class = share(fb.Dirichlet(alpha), [100_000] * 4, clients=300, size=400)
    assert (by_class / 400).var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.2)


def test_a_balanced_split_of_svhn_gives_the_papers_4659_samples_a_client():
    svhn = [4948, 13861, 10585, 8497, 7458, 6882, 5727, 5595, 5045, 4659]
    shares, by_class = share(fb.BalancedIID(), svhn, clients=10)
    assert set(by_class.sum(1)) == {4659}
    assert set(by_class.ravel()) == {465, 466}
    assert len(set(np.concatenate(list(shares.values())))) == 46_590


def test_some_classes_are_never_seen():
    shares, by_class = share(fb.SomeClasses(2), [20] * 3, clients=4, size=6)
    assert by_class.tolist() == [[3, 3, 0], [0, 3, 3], [3, 0, 3], [3, 3, 0]]
    assert len(set(np.concatenate(list(shares.values())))) == 24


def test_a_field_makes_the_clients_and_small_ones_can_be_left_out():
    user = np.array(["b", "a", "b", "c", "a", "b"])
    shares, _ = share(fb.ByField("User", min_samples=2), [3, 3], clients=10, user=user)
    assert {name: sorted(rows) for name, rows in shares.items()} == {"a": [1, 4], "b": [0, 2, 5]}


@pytest.mark.parametrize("split", [fb.IID(), fb.BalancedIID(), fb.Dirichlet(), fb.SomeClasses()])
def test_more_clients_than_samples_is_refused(split):
    with pytest.raises(fb.UserError, match="11 clients need at least 11 samples, but toy has 10"):
        share(split, [5, 5], clients=11)


def test_by_worker_takes_the_busiest_workers_of_a_table_like_cifar10ns(tmp_path):
    np.savez("d.npz", x=np.eye(8), y=[0, 1] * 4)
    table = "Image-batch,Worker1-id,Worker2-id\n0--1,7,1\n2--4,30,1\n5--5,4,2\n6--7,30,2\n"
    (tmp_path / "side.csv").write_text(table)
    data = fb.FederatedData("d.npz", clients=2, holdout=0, split=fb.ByWorker("side.csv"))
    rows = {name: own.train.rows.tolist() for name, own in load(data, 0).clients.items()}
    assert rows == {"7": [0, 1], "30": [2, 3, 4, 6, 7]}
    (tmp_path / "side.csv").write_text(table.replace("5--5,4,2\n", ""))
    with pytest.raises(fb.UserError, match=r"no worker for rows such as \[5\]"):
        load(data, 0)


def test_a_long_tail_falls_geometrically():
    np.savez("d.npz", x=np.zeros((300, 1)), y=np.arange(300) % 3)
    data = fb.FederatedData("d.npz", clients=5, holdout=0, split=fb.LongTail(ratio=4))
    assert load(data, 0).pooled.labels.bincount().tolist() == [100, 50, 25]


def test_with_seed_1_a_split_by_class_gives_the_clients_in_pfllibs_readme():
    mnist = [6903, 7877, 6990, 7141, 6824, 6313, 6876, 7293, 6825, 6958]
    shares, by_class = share(fb.DirichletByClass(0.1, min_samples=40, seed=1), mnist, clients=20)
    assert by_class[0].tolist() == [140, 890, 0, 0, 1, 319, 0, 29, 1067, 184]
    assert by_class.sum(1)[:3].tolist() == [2630, 499, 1630]
    assert sorted(np.concatenate(list(shares.values()))) == list(range(70_000))


def test_a_split_by_class_keeps_the_mean_size_and_the_least_or_says_that_it_cannot():
    _, by_class = share(fb.DirichletByClass(0.3, min_samples=8), [200, 0, 200], clients=5, size=20)
    assert by_class.sum() == 100
    assert 8 <= by_class.sum(1).min() < 20
    with pytest.raises(fb.UserError, match="fewer than 11 samples"):
        share(fb.DirichletByClass(min_samples=11), [10, 10], clients=2)


def test_a_client_has_a_class_with_the_class_chance():
    split = fb.DirichletByClass(100, min_samples=1, skip_full=False, class_chance=0.7)
    _, by_class = share(split, [1000] * 20, clients=50)
    assert (by_class > 0).mean() == pytest.approx(0.7, abs=0.05)
