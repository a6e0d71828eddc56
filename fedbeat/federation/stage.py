"""What a method is to the loop: a list of stages, each made of rounds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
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

    Methods that take a `Server` run on the server. Tasks, which take a `Client` and a `Message`
    and return a `Message`, run on clients. The two may be in different processes, so a stage keeps
    nothing on itself: the server's memory is the state, a dataclass of tensors and plain values
    that is saved after every round, and a client's memory is `Client.save`.

    A stage's fields are its settings, but for those with `compare=False`. Two runs may share a
    finished stage if its class and its settings are equal.

    Attributes:
        needs_every_client: Set it in a stage that compares or subtracts totals, which must then
            come from the same clients. A round with a missing reply does not count. It is played
            again once an absent site is back, and a client's error stops the run.
    """

    name: str
    needs_every_client: bool = False
    state_type: ClassVar[type] = NoState

    @property
    def rounds(self) -> int:
        return 1

    @property
    def needs(self) -> tuple[str, ...] | None:
        """The stages that must be finished first. None means all that come before."""
        return None

    @property
    def is_yardstick(self) -> bool:
        """True for a bound or a control, whose score is never the method's own."""
        return False

    @property
    def is_wanted(self) -> bool:
        """False for a stage that runs only when it is asked for by name."""
        return True

    @property
    def hands_over(self) -> Product | None:
        """What its `checkpoint`, or each client's saved state, is for `predict` and `audit`.

        A stage whose checkpoint holds no network hands over nothing, whatever this says.
        """
        return "classifier"

    def settings(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **plain(self)}

    def start(self, server: Server) -> State:
        """The state before the first round."""
        return self.state_type()

    @abstractmethod
    def round(self, server: Server, state: State) -> State:
        """Play one round, and return the new state."""

    def is_done(self, state: State) -> bool:
        """True if no further round is needed, or none at all."""
        return False

    def finish(self, server: Server, state: State) -> State:
        """The state to hand over. If it is another object, it is evaluated again."""
        return state

    def evaluate(self, server: Server, state: State) -> None:
        """Have the model scored. Scores go to the logs, and no stage can read them."""

    def checkpoint(self, server: Server, state: State) -> dict[str, Any]:
        """What `final.ckpt` holds beside the state, for a module's `load_from_checkpoint`."""
        return {}


class Method(Choice, ABC):
    """A way to train across clients. Subclass it as a dataclass whose fields are its options."""

    # True for a bound, such as training on true labels. A comparison does not rank it as a rival.
    is_bound: ClassVar[bool] = False
    # If each client keeps a network of its own: the options that a real site may set for itself,
    # besides that network. None means that all share one.
    personal_options: ClassVar[tuple[str, ...] | None] = None
    # True if it needs a client's reply apart from the others', which secure sums never show.
    asks_single_clients: ClassVar[bool] = False

    @property
    def simulation_only(self) -> str | None:
        """Why the method cannot run between real sites, if it cannot."""
        return None

    def in_edition(self, edition: int) -> Self:
        """The same, with the defaults that it had in that edition, where they have changed."""
        return self

    def for_update(self) -> Self:
        """For a start from an earlier model: plans at their default rounds play a third of them."""
        if not is_dataclass(self):
            return self
        changes: dict[str, Any] = {}
        for each in fields(self):
            own, usual = getattr(self, each.name), each.default
            if isinstance(own, Method):
                changes[each.name] = own.for_update()
            elif isinstance(own, Plan) and own.rounds == getattr(usual, "rounds", None):
                changes[each.name] = replace(own, rounds=max(1, own.rounds // 3))
        return self if self.personal_options is not None else replace(self, **changes)

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        """Those under differential privacy, whose tasks must bound what one row can change."""
        raise NotImplementedError

    def reading(self, description: Description, network: Blueprint | None) -> Description:
        """The description to train under. A method may change how texts become tokens."""
        return description

    @abstractmethod
    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        """The stages, in order. Raise `UserError` for options that do not suit the data.

        Args:
            description: What is known about the clients' data.
            network: The network that the user chose, if any.
        """


def require_private_stages(method: Method) -> None:
    """A subclass does not inherit them: they would ignore whatever it has changed."""
    require(
        "private_stages" in vars(type(method)),
        f"{type(method).__name__} has no bound on what one row can change, so ε cannot cover it. "
        "Use Auto, FedAvg, GCE, SCE or JointTransition, or --trainer.privacy.secure alone.",
    )
