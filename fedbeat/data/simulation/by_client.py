"""Label noise whose rate differs between clients, as the benchmarks of the field add it."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedbeat.data.simulation.linear_classifier import fit_linear_classifier
from fedbeat.data.simulation.noise import CleanData, Noise, TransitionRows
from fedbeat.errors import require, require_between
from fedbeat.seeding import generator

Kind = Literal["symmetric", "pair", "mixed", "predicted"]


@dataclass(frozen=True)
class ByClient(Noise):
    """Some clients are noisy, each at its own level (Xu et al., 2022).

    Args:
        noisy_share: The chance that a client is noisy, ρ.
        floor: A noisy client redraws a share of its labels from all classes alike. That share is
            uniform between this and 1.
    """

    noisy_share: float = 0.6
    floor: float = 0.5

    def __post_init__(self) -> None:
        require_between("noisy_share", self.noisy_share, 0, 1)
        require_between("floor", self.floor, 0, 1)

    def transition(self, clean: CleanData) -> TransitionRows:
        levels = torch.zeros(len(clean.source), 1)
        for name, rows in clean.shares.items():
            coin, severity = torch.rand(2, generator=generator(clean.seed, "noise level", name))
            if coin < self.noisy_share:
                levels[rows] = self.floor + (1 - self.floor) * severity
        classes = clean.num_classes
        return lambda rows, true: (
            (1 - levels[rows]) * one_hot(true, classes) + levels[rows] / classes
        )


@dataclass(frozen=True)
class ClientRates(Noise):
    """Each noisy client has its own share of wrong labels, as in FedNoisy, FedELC and FedNoRo.

    Args:
        kind: A wrong label is any other class (`symmetric`), or one fixed class (`pair`). With
            `mixed`, the first half of the noisy clients has the one and the rest the other. With
            `predicted`, a classifier's doubts decide which samples flip, and to which class.
        min_rate: The low end of the rates.
        max_rate: The high end.
        evenly: The rates rise in equal steps from the low end, and stop a step below the high
            one. Otherwise they are drawn uniformly.
        noisy_share: The share of clients that are noisy.
        own_classes: A wrong label is always a class that its client has.
        pairs: For each class, the position of the class that it flips to. By default the next.
    """

    kind: Kind = "symmetric"
    min_rate: float = 0.3
    max_rate: float = 0.5
    evenly: bool = False
    noisy_share: float = 1.0
    own_classes: bool = False
    pairs: list[int] | None = None

    def __post_init__(self) -> None:
        require(self.kind in get_args(Kind), f"kind must be one of {', '.join(get_args(Kind))}.")
        require_between("max_rate", self.max_rate, 0, 1)
        require_between("min_rate", self.min_rate, 0, self.max_rate)
        require_between("noisy_share", self.noisy_share, 0, 1)

    def transition(self, clean: CleanData) -> TransitionRows:
        noisy_clients = self._kinds_and_rates(clean)
        owners = torch.full((len(clean.source),), -1)
        client_transitions = []
        for owner, (name, (kind, rate)) in enumerate(noisy_clients.items()):
            owners[clean.shares[name]] = owner
            client_transitions.append(self._at_client(clean, clean.shares[name], kind, rate))

        def transition_rows(rows: Tensor, true: Tensor) -> Tensor:
            result = one_hot(true, clean.num_classes).float()
            for owner in set(owners[rows].tolist()) - {-1}:
                is_owned = owners[rows] == owner
                result[is_owned] = client_transitions[owner](rows[is_owned], true[is_owned])
            return result

        return transition_rows

    def _kinds_and_rates(self, clean: CleanData) -> dict[str, tuple[str, float]]:
        """Return the kind of noise and its rate for each noisy client."""
        names, random = list(clean.shares), generator(clean.seed, "client rates")
        order = torch.randperm(len(names), generator=random)
        noisy = order[: round(self.noisy_share * len(names))].sort().values
        kinds = ("symmetric", "pair") if self.kind == "mixed" else (self.kind,)
        result = {}
        for kind, group in zip(kinds, noisy.tensor_split(len(kinds)), strict=True):
            steps = torch.arange(len(group)) / len(group)
            levels = steps if self.evenly else torch.rand(len(group), generator=random)
            for client, level in zip(group.tolist(), levels.tolist(), strict=True):
                rate = self.min_rate + level * (self.max_rate - self.min_rate)
                result[names[client]] = kind, rate
        return result

    def _at_client(self, clean: CleanData, held: Tensor, kind: str, rate: float) -> TransitionRows:
        """Return the transition of one client, which holds the rows `held`."""
        labels, num_classes = clean.labels[held], clean.num_classes
        is_allowed = (labels.bincount(minlength=num_classes) > 0) | (not self.own_classes)
        pairs = self._pairs(is_allowed) if kind == "pair" else None
        if kind == "predicted":
            predict = fit_linear_classifier(clean, held)
            own_doubts = 1 - predict(held).softmax(1).float().gather(1, labels[:, None])
            scale = _scale_for_rate(own_doubts, rate)

        def transition_rows(rows: Tensor, true: Tensor) -> Tensor:
            identity = one_hot(true, num_classes).float()
            chance: Tensor | float = rate
            if pairs is not None:
                wrong = one_hot(pairs[true], num_classes).float()
            else:
                wrong = (1 - identity) * is_allowed
            if kind == "predicted":
                probabilities = predict(rows).softmax(1).float()
                chance = 1 - (-scale * (1 - probabilities.gather(1, true[:, None]))).exp()
                wrong *= probabilities
            total = wrong.sum(1, keepdim=True)  # It is 0 if no other class is allowed.
            return identity.lerp(torch.where(total > 0, wrong / total, identity), chance)

        return transition_rows

    def _pairs(self, is_allowed: Tensor) -> Tensor:
        """Return the class that each flips to. For one that is not allowed, the next that is."""
        classes = torch.arange(len(is_allowed))
        allowed = classes[is_allowed]
        following = allowed[torch.searchsorted(allowed, classes, right=True) % len(allowed)]
        if self.pairs is None:
            return following
        require(
            len(self.pairs) == len(classes) and set(self.pairs) <= set(classes.tolist()),
            f"data.noise.pairs needs {len(classes)} numbers, from 0 to {len(classes) - 1}.",
        )
        pairs = torch.tensor(self.pairs)
        return torch.where(is_allowed[pairs], pairs, following)


def _scale_for_rate(doubts: Tensor, rate: float) -> float:
    """Return the λ at which the chances 1 − exp(−λ · doubt) have the mean `rate`.

    Those are the chances of being among many samples that are drawn by doubt without replacement.
    """
    low, high = 1e-9, 1e9
    for _ in range(40):
        middle = (low * high) ** 0.5
        is_too_low = (1 - (-middle * doubts).exp()).mean() < rate
        low, high = (middle, high) if is_too_low else (low, middle)
    return low
