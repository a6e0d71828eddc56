"""A model that is fitted from sums. It never calls the server, so several can share an exchange."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from fedbeat.data.description import Description
from fedbeat.federation.message import Message, Tensors
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.networks.blend import Blend
from fedbeat.targets.target import Target

State = TypeVar("State")


@dataclass(frozen=True)
class Query:
    """What a learner asks of every client.

    Args:
        message: What `Learner.statistics` is given.
        like: Tensors with the names, shapes and types of the sums that it must return.
    """

    message: Message
    like: Tensors


@dataclass(frozen=True)
class Problem:
    """What a learner is fitted to: the data as all know it, and the kind of its outcome."""

    description: Description
    target: Target

    @classmethod
    def of(cls, description: Description) -> "Problem":
        return cls(description, description.target)


class Fitter(ABC, Generic[State]):
    """Anything that is fitted by asking for sums until it has seen enough.

    Its state is a dataclass of tensors and plain values, which is saved after every round.
    """

    @abstractmethod
    def query(self, state: State, is_first_of_round: bool) -> Query | None:
        """Return the next question, or None once the fit is finished.

        Args:
            is_first_of_round: A client may have restarted since the last round. So the first
                question of each round must hold whatever the client is to keep in memory.
        """

    @abstractmethod
    def update(self, state: State, totals: Tensors) -> State:
        """Return the state after all clients' statistics have been summed."""


@dataclass(frozen=True)
class Learner(Fitter[State]):
    """One of the models that `Auto` stacks. It fits all folds' models at once.

    Subclass it as a dataclass. `statistics` and `out_of_fold` run on a client, and all else on
    the server.
    """

    problem: Problem

    # Its key in messages and checkpoints, and what it is called in the terminal.
    name: ClassVar[str]
    title: ClassVar[str]
    state_type: ClassVar[type]
    # A model for each fold, trained on the other folds, and last a model of all rows.
    model_count: ClassVar[int] = FOLDS + 1

    @abstractmethod
    def start(self, seed: int) -> State:
        """Return the state before the first question. All randomness must follow from `seed`."""

    @abstractmethod
    def statistics(self, rows: Rows, query: Message) -> Tensors:
        """Return sums over the rows. Only those in `rows.is_training[fold]` may shape that model.

        Integers add up to the same bits however the rows are spread over clients and processes.
        """

    @abstractmethod
    def model(self, state: State) -> Message:
        """Return what a client needs of the finished models for `out_of_fold`."""

    @abstractmethod
    def out_of_fold(self, rows: Rows, model: Message) -> Tensor:
        """Return each row's logits, [N, C], by the model that never saw the row."""

    @abstractmethod
    def network(self, state: State) -> tuple[dict[str, Any], Tensors]:
        """Return the finished model as arguments of `network_class`, and its `state_dict`."""

    @property
    def network_class(self) -> type[nn.Module]:
        """The module that maps inputs to logits. It is never sent, so a site runs its own code.

        `Blend` without trees is a plain linear layer.
        """
        return Blend

    @property
    def max_exchanges(self) -> int:
        """The most exchanges that a fit takes, for the time left, or 0 if that is not known."""
        return 0

    def rough(self) -> "Learner[State] | None":
        """Return a version that takes a dozen exchanges, to screen labels by, or None."""
        return None

    def metrics(self, state: State) -> dict[str, Any]:
        """Return numbers for the logs."""
        return {}
