"""The two classes that a federated algorithm subclasses: a `Method` is a list of `Stage`s."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.errors import require
from fedbeat.federation.plan import Plan
from fedbeat.federation.protocol import Product
from fedbeat.federation.server import Server
from fedbeat.settings import Choice, plain

State = TypeVar("State")


@dataclass(frozen=True)
class NoState:
    """The state of a stage whose server remembers nothing."""


class Stage(ABC, Generic[State]):
    """Rounds of exchanges between the server and its clients. Subclass it as a dataclass.

    The loop calls `start` once, then `round` and `evaluate` for each round, and `finish` last.
    These run on the server. A task is a method that takes a `Client` and a `Message` and returns a
    `Message`, and it runs on clients.

    The server and the clients may be in different processes, so a stage keeps nothing on itself.
    The server remembers through the state, a dataclass of tensors and plain values that is saved
    after every round. A client remembers through `Client.save`.

    A stage's settings are its fields, except those with `compare=False`. Two runs may share a
    finished stage if its class and its settings are equal.

    Attributes:
        needs_every_client: Set it in a stage that compares or subtracts totals, which must then
            come from the same clients. A round with a missing reply does not count. It is played
            again once an absent site is back, and a client's error stops the run.
        state_type: The dataclass of the state.
    """

    name: str
    needs_every_client: bool = False
    state_type: ClassVar[type] = NoState

    @property
    def rounds(self) -> int:
        """The number of rounds, unless `is_done` ends the stage sooner."""
        return 1

    @property
    def max_rounds(self) -> int:
        """The most rounds to expect, for the time left. It may be a tighter bound than `rounds`."""
        return self.rounds

    @property
    def needs(self) -> tuple[str, ...] | None:
        """The stages that must be finished first. None means all that come before."""
        return None

    @property
    def is_yardstick(self) -> bool:
        """Whether the stage is only for comparison, so that its score is not the method's."""
        return False

    @property
    def is_wanted(self) -> bool:
        """Whether the stage runs by default. If not, it runs only when asked for by name."""
        return True

    @property
    def hands_over(self) -> Product | None:
        """The kind of model that `predict` and `audit` find in the checkpoint or the clients.

        A stage whose checkpoint holds no network hands over nothing, whatever this says.
        """
        return "classifier"

    def settings(self) -> dict[str, Any]:
        """Return the class name and the fields, which identify the stage in a run folder."""
        return {"kind": type(self).__name__, **plain(self)}

    def start(self, server: Server) -> State:
        """Return the state before the first round."""
        return self.state_type()

    @abstractmethod
    def round(self, server: Server, state: State) -> State:
        """Play one round, and return the new state."""

    def is_done(self, state: State) -> bool:
        """Return whether to skip the remaining rounds. The loop asks before every round."""
        return False

    def finish(self, server: Server, state: State) -> State:
        """Return the final state. The loop evaluates it again only if it is a new object."""
        return state

    def evaluate(self, server: Server, state: State) -> None:
        """Score the model. The scores go to the logs, and no stage can read them."""

    def checkpoint(self, server: Server, state: State) -> dict[str, Any]:
        """Return what `final.ckpt` holds beside the state, for `load_from_checkpoint`."""
        return {}


class Method(Choice, ABC):
    """A way to train across clients. Subclass it as a dataclass whose fields are its options.

    Attributes:
        is_bound: Whether the method is an upper bound, such as training on true labels. A
            comparison does not rank a bound as a rival.
        personal_options: None if all clients share one network. If each client keeps its own, the
            options that a real site may set for itself, besides its network.
        asks_single_clients: Whether the method needs one client's reply apart from the others',
            which secure sums never show.
        needs_classes: Whether the method is refused for any target but one class for each row. Set
            it to False in a method that reaches the labels only through `description.target`.
    """

    is_bound: ClassVar[bool] = False
    personal_options: ClassVar[tuple[str, ...] | None] = None
    asks_single_clients: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = True

    @property
    def simulation_only(self) -> str | None:
        """The reason why the method cannot run between real sites, or None if it can."""
        return None

    def for_update(self) -> Self:
        """Return the method for updating an earlier model, which takes fewer rounds.

        Each plan whose rounds the user has left at the default gets a third of them.
        """
        if not is_dataclass(self) or self.personal_options is not None:
            return self
        changes: dict[str, Any] = {}
        for option in fields(self):
            value = getattr(self, option.name)
            default_rounds = getattr(option.default, "rounds", None)
            if isinstance(value, Method):
                changes[option.name] = value.for_update()
            elif isinstance(value, Plan) and value.rounds == default_rounds:
                changes[option.name] = replace(value, rounds=max(1, value.rounds // 3))
        return replace(self, **changes)

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        """Return the stages under differential privacy. Their tasks must bound a row's effect."""
        raise NotImplementedError

    def data_options(self, data: FederatedData) -> FederatedData:
        """Return the options to load the data with. Override it to hold out no rows."""
        return data

    def reading(self, description: Description, network: Blueprint | None) -> Description:
        """Return the description to train with. Override it to change how texts are tokenised."""
        return description

    @abstractmethod
    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        """Return the stages in order. Raise `UserError` for options that do not suit the data.

        Args:
            description: What is known about the clients' data.
            network: The network that the user chose, if any.
        """


def require_private_stages(method: Method) -> None:
    """Refuse a method whose own class does not define `private_stages`.

    Inherited private stages would ignore whatever the subclass has changed.
    """
    require(
        "private_stages" in vars(type(method)),
        f"{type(method).__name__} has no bound on what one row can change, so ε cannot cover it. "
        "Use Auto, FedAvg, GCE, SCE or JointTransition, or --trainer.privacy.secure alone.",
    )
