"""Ways to share the rows of one source among clients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedbeat.data.readers.workers import read_workers
from fedbeat.data.source import Source, encode
from fedbeat.errors import UserError, require, require_at_least, require_between
from fedbeat.settings import Choice

Shares = dict[str, np.ndarray]

MAX_DRAWS = 1000


@dataclass(frozen=True)
class Pool:
    """What there is to share: `rows` of `source`, among `clients` of `size` samples each.

    With `size` None, clients take all there is.
    """

    source: Source
    rows: np.ndarray
    clients: int
    size: int | None
    random: np.random.Generator

    def sizes(self) -> list[int]:
        """Return each client's size, equal to within one. Refuse a pool that is too small."""
        needed = self.clients * (self.size or 1)
        require(
            needed <= len(self.rows),
            f"{self.clients} clients need at least {needed} samples, but {self.source.name} has "
            f"{len(self.rows)} to share. Lower --data.clients or --data.samples_per_client.",
        )
        total = needed if self.size else len(self.rows)
        return [len(range(client, total, self.clients)) for client in range(self.clients)]

    def require_classes(self) -> None:
        require(
            self.source.target == "classes",
            f"This data.split shares rows out by class, and data.target is {self.source.target}. "
            "Use IID or ByField.",
        )

    def by_class(self) -> list[np.ndarray]:
        """Return the rows of each class, shuffled."""
        self.require_classes()
        rows = self.random.permutation(self.rows)
        return _group_rows(rows, self.source.y[rows], len(self.source.classes))


class Split(Choice, ABC):
    """Decides which client holds which rows."""

    @abstractmethod
    def share(self, pool: Pool) -> Shares:
        """Return the rows of each client, by name. No row is given twice."""


@dataclass(frozen=True)
class IID(Split):
    """Clients of equal size, drawn at random."""

    def share(self, pool: Pool) -> Shares:
        ends = np.cumsum(pool.sizes())
        return _name_by_number(np.split(pool.random.permutation(pool.rows), ends)[:-1])


@dataclass(frozen=True)
class BalancedIID(Split):
    """Every client has equally many of each class. What larger classes have over is left out."""

    def share(self, pool: Pool) -> Shares:
        total = sum(pool.sizes())
        classes = [rows for rows in pool.by_class() if len(rows)]
        smallest = min(map(len, classes))
        available = smallest * len(classes)
        require(
            available >= (total if pool.size else pool.clients),
            f"The smallest class has {smallest} samples, so a balanced split has {available} for "
            f"{pool.clients} clients. Ask for fewer, or use --data.split IID.",
        )
        total = min(total, available)
        counts = [len(range(index, total, len(classes))) for index in range(len(classes))]
        deck = np.concatenate([rows[:count] for rows, count in zip(classes, counts, strict=True)])
        return _name_by_number([deck[client :: pool.clients] for client in range(pool.clients)])


@dataclass(frozen=True)
class LongTail(Split):
    """Clients of equal size, at random, from classes whose sizes fall geometrically.

    Args:
        ratio: How many times the first class outnumbers the last.
    """

    ratio: float = 10.0

    def __post_init__(self) -> None:
        require(1 <= self.ratio < np.inf, f"ratio must be at least 1, not {self.ratio}.")

    def share(self, pool: Pool) -> Shares:
        classes = [rows for rows in pool.by_class() if len(rows)]
        shares = np.geomspace(1, 1 / self.ratio, len(classes))
        scale = min(len(rows) / share for rows, share in zip(classes, shares, strict=True))
        kept = [rows[: round(scale * share)] for rows, share in zip(classes, shares, strict=True)]
        return IID().share(replace(pool, rows=np.concatenate(kept)))


@dataclass(frozen=True)
class Dirichlet(Split):
    """Clients of equal size, each with class shares drawn from a Dirichlet distribution.

    When a class runs out, a client makes up for it from the others.

    Args:
        alpha: The concentration. Smaller values give each client fewer classes.
    """

    alpha: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.alpha < np.inf, f"alpha must be above 0, not {self.alpha}.")

    def share(self, pool: Pool) -> Shares:
        classes = pool.by_class()
        left = np.array([len(rows) for rows in classes])
        clients = []
        for size in pool.sizes():
            # A small alpha draws exact zeros, which would leave no class to make up from.
            shares = pool.random.dirichlet(np.full(len(classes), self.alpha)) + 1e-12
            counts = np.zeros_like(left)
            while missing := size - counts.sum():  # Each pass fills the client or empties a class.
                open_shares = shares * (counts < left)
                drawn = pool.random.multinomial(missing, open_shares / open_shares.sum())
                counts = np.minimum(counts + drawn, left)
            taken = [classes[c][left[c] - counts[c] : left[c]] for c in np.flatnonzero(counts)]
            clients.append(np.concatenate(taken))
            left -= counts
        return _name_by_number(clients)


@dataclass(frozen=True)
class DirichletByClass(Split):
    """Clients of unequal size: each class is divided among them by a Dirichlet draw.

    `--data.samples_per_client` sets their mean size.

    Args:
        alpha: The concentration. Smaller values give each class to fewer clients.
        min_samples: The split is drawn again until every client has so many samples.
        skip_full: A client that has reached the mean size gets none of the later classes.
        class_chance: The chance that a client takes part in a class's draw: FedCorr's p.
        seed: Draw from NumPy's `RandomState(seed)`, whatever the run's seed. With 1, the clients
            are those of PFLlib.
    """

    alpha: float = 0.5
    min_samples: int = 10
    skip_full: bool = True
    class_chance: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.alpha < np.inf, f"alpha must be above 0, not {self.alpha}.")
        require_at_least("min_samples", self.min_samples, 1)
        require(0 < self.class_chance <= 1, "class_chance must be above 0 and at most 1.")
        require_between("seed", self.seed or 0, 0, 2**32 - 1)

    def share(self, pool: Pool) -> Shares:
        pool.require_classes()
        random = pool.random if self.seed is None else np.random.RandomState(self.seed)
        total = sum(pool.sizes())
        rows = pool.rows if total == len(pool.rows) else random.permutation(pool.rows)[:total]
        classes = _group_rows(rows, pool.source.y[rows], len(pool.source.classes))
        for _ in range(MAX_DRAWS):
            clients = [rows[:0]] * pool.clients
            for class_rows in classes:
                shuffled = random.permutation(class_rows)
                # A small alpha draws exact zeros, which could leave no client to take the class.
                shares = random.dirichlet(np.full(pool.clients, self.alpha)) + 1e-300
                if self.skip_full and len(class_rows):
                    shares *= [len(held) < total / pool.clients for held in clients]
                if self.class_chance < 1:
                    drawn = shares * (random.random(pool.clients) < self.class_chance)
                    shares = drawn if drawn.any() else shares
                cuts = (np.cumsum(shares / shares.sum()) * len(shuffled)).astype(int)[:-1]
                parts = np.split(shuffled, cuts)
                clients = [np.concatenate(pair) for pair in zip(clients, parts, strict=True)]
            if min(map(len, clients)) >= self.min_samples:
                return _name_by_number(clients)
        raise UserError(
            f"In {MAX_DRAWS} draws, some client always had fewer than {self.min_samples} samples. "
            "Raise --data.split.alpha, or lower --data.split.min_samples or --data.clients."
        )


@dataclass(frozen=True)
class SomeClasses(Split):
    """Each client sees only some classes, equally many of each, and never the others.

    Args:
        classes_per_client: Client k sees this many, counting on from class k.
    """

    classes_per_client: int = 2

    def share(self, pool: Pool) -> Shares:
        pool.sizes()  # This refuses a pool that is too small.
        classes = pool.by_class()
        require(
            1 <= self.classes_per_client <= len(classes),
            f"classes_per_client must be between 1 and {len(classes)}.",
        )
        offsets = np.arange(self.classes_per_client)
        client_classes = (np.arange(pool.clients)[:, None] + offsets) % len(classes)
        num_holders = np.bincount(client_classes.ravel())
        max_size = min(len(classes[label]) // count for label, count in enumerate(num_holders))
        size = pool.size // self.classes_per_client if pool.size else max_size
        require(
            1 <= size <= max_size,
            f"Each client would get {size} samples of a class, and between 1 and {max_size} can be "
            "had. Change --data.samples_per_client or --data.clients.",
        )
        piles = [iter(np.split(rows, range(size, len(rows), size))) for rows in classes]
        shares = [[next(piles[label]) for label in labels] for labels in client_classes]
        return _name_by_number([np.concatenate(share) for share in shares])


@dataclass(frozen=True)
class ByField(Split):
    """One client for each value of a field. `--data.clients` does not apply.

    Args:
        field: The column that names each row's client.
        min_samples: Values with fewer rows are left out.
    """

    field: str = "client"
    min_samples: int = 1

    def __post_init__(self) -> None:
        require_at_least("min_samples", self.min_samples, 1)

    def share(self, pool: Pool) -> Shares:
        owners, names = encode(pool.source.column(self.field)[pool.rows])
        groups = zip(names, _group_rows(pool.rows, owners, len(names)), strict=True)
        shares = {name: rows for name, rows in groups if len(rows) >= self.min_samples}
        require(shares, f"No {self.field} has {self.min_samples} samples. Lower min_samples.")
        return _limit_sizes(shares, pool)


@dataclass(frozen=True)
class ByWorker(Split):
    """The workers who labelled the most images in CIFAR-10N, by its table of side information.

    The workers' error rates differ no more than with the workers shuffled, so the published table
    does not seem to line up with the published labels.

    Args:
        path: `side_info_cifar10N.csv`.
        label_set: 1, 2 or 3, for the workers of `random_label1` to `random_label3`.
    """

    path: str = "side_info_cifar10N.csv"
    label_set: int = 1

    def __post_init__(self) -> None:
        require_between("label_set", self.label_set, 1, 3)

    def share(self, pool: Pool) -> Shares:
        workers = read_workers(Path(self.path).expanduser(), self.label_set, len(pool.source))
        owners, names = encode(workers[pool.rows])
        require(pool.clients <= len(names), f"{self.path} has only {len(names)} workers.")
        groups = zip(names, _group_rows(pool.rows, owners, len(names)), strict=True)
        busiest_first = sorted(groups, key=lambda group: -len(group[1]))
        return _limit_sizes(dict(busiest_first[: pool.clients]), pool)


@dataclass(frozen=True)
class SortedUsers(Split):
    """Sort by the field `user` and cut into blocks of about equal size, keeping each user whole."""

    def share(self, pool: Pool) -> Shares:
        pool.sizes()
        cuts = np.arange(1, pool.clients) / pool.clients
        blocks = cut_between_users(pool.rows, pool.source.column("user"), cuts)
        require(
            all(map(len, blocks)),
            f"{pool.source.name} has too few users for {pool.clients} clients of equal size.",
        )
        return _limit_sizes(_name_by_number(blocks), pool)


def cut_between_users(rows: np.ndarray, users: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
    """Sort the rows by user, and cut at the start of the user that each share falls on."""
    codes, _ = encode(users[rows])
    order = np.argsort(codes, kind="stable")
    ranked = np.append(codes[order], len(rows))
    cuts = np.searchsorted(ranked, ranked[np.round(shares * len(rows)).astype(int)])
    return np.split(rows[order], cuts)


def _group_rows(rows: np.ndarray, keys: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(keys, minlength=count))
    return np.split(rows[np.argsort(keys, kind="stable")], ends[:-1])


def _name_by_number(shares: list[np.ndarray]) -> Shares:
    return {str(number): rows for number, rows in enumerate(shares)}


def _limit_sizes(shares: Shares, pool: Pool) -> Shares:
    return {name: pool.random.permutation(rows)[: pool.size] for name, rows in shares.items()}
