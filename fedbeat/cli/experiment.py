"""LightningCLI, reading flags and YAML into the arguments of `FederatedTrainer`."""

import logging
import re
from argparse import SUPPRESS, ArgumentError
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import nn

import fedbeat
from fedbeat.blueprint import ARGUMENTS_FROM_DATA, Blueprint
from fedbeat.cli.arguments import prepare_arguments, stored_method_name
from fedbeat.cli.help import GroupHelp, short_help
from fedbeat.data.options import FederatedData
from fedbeat.data.simulation.noise import Noise
from fedbeat.data.simulation.splits import Split
from fedbeat.errors import UserError
from fedbeat.federation.stage import Method
from fedbeat.inference.trainer import FederatedTrainer
from fedbeat.methods.auto import Auto
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.methods.stored import register_blueprint_type
from fedbeat.networks.mlp import MLP
from fedbeat.runs.run import FORMAT_VERSION, require_known_format

DEFAULT_METHOD = "Auto"
NETWORKS = "SmallCNN, ResNet18, ResNet34, MLP, TextBag, TextMLP, TextLSTM, FineTuned"
CLASS_OPTIONS = {"method": Method, "network": nn.Module, "data.noise": Noise, "data.split": Split}

register_blueprint_type()
# A class must be imported for its bare name to be found.
_PUBLIC_CLASSES = {name: getattr(fedbeat, name) for name in fedbeat.__all__ if name[0].isupper()}
logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class Parser(LightningArgumentParser):
    """Raises its errors, without the page of usage that would bury them."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ArgumentError(None, message) from ex

    def format_help(self, *args: Any) -> str:
        if "--data.help" not in self._option_string_actions:  # It is the parser of one class.
            return super().format_help(*args)
        default = self.get_default("method")["class_path"].rpartition(".")[2]
        texts = {
            "method": f"{_list_choices(Method)} or a class path. [{default}]",
            "config": "A YAML file of options, or a name that `fedbeat configs` lists.",
        }
        return short_help(self, texts)


class Experiment(LightningCLI):
    """Parses and builds everything, and runs nothing.

    Args:
        method: The default method's name. Without one it is that of a resumed run, or Auto.

    Attributes:
        trainer: The `FederatedTrainer`.
        parts: The method, the data and the network, as its `fit` and `test` take them.
        config: All options as they were parsed.
    """

    trainer: Any

    def __init__(
        self, arguments: Sequence[str], method: str | None = None, **parser_options: str
    ) -> None:
        self._arguments = prepare_arguments(arguments)
        self._default_method = method or stored_method_name(arguments) or DEFAULT_METHOD
        try:
            super().__init__(
                trainer_class=FederatedTrainer,  # type: ignore[arg-type]
                parser_class=Parser,
                parser_kwargs={
                    "dump_header": None,
                    "exit_on_error": False,
                    "allow_abbrev": False,
                    **parser_options,
                },
                run=False,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
        except (ArgumentError, ValueError, TypeError) as error:
            raise UserError(_explain_error(error)) from error

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="The seed.")
        parser.add_argument("--format_version", type=int, default=FORMAT_VERSION, help=SUPPRESS)
        parser.add_argument(
            "--run_dir",
            type=str | None,
            help="Where the run lives; by default a new folder under runs/. The same command again "
            "resumes it, and so does this flag alone.",
        )
        parser.add_argument(
            "--init_from",
            type=str | None,
            help="Update this earlier run's model on changed data, and compare the two.",
        )
        parser.add_argument(
            "--from_run", type=str | None, help="Reuse the finished stages of this other run."
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        name = self._default_method
        method = {"class_path": name if "." in name else f"fedbeat.{name}"}
        parser.add_subclass_arguments(Method, "method", default=method)
        parser.add_subclass_arguments(
            (MLP, nn.Module),  # Ours first, since torchvision has an MLP too.
            "network",
            skip=set(ARGUMENTS_FROM_DATA),
            instantiate=False,
            fail_untyped=False,
            help=f"{NETWORKS} or a class path. By default it suits the input.",
        )
        parser.add_class_arguments(FederatedData, "data")
        parser.add_class_arguments(FederatedTrainer, "trainer")
        for group in ("data", "trainer"):
            parser.add_argument(f"--{group}.help", action=GroupHelp)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)
        require_known_format(self.config, "The config")

    def instantiate_classes(self) -> None:
        built = self.parser.instantiate(self.config)
        self.trainer = built.trainer
        network = self.config.get("network")
        self.parts = built.method, built.data, network and _to_blueprint(network)

    @property
    def trainer_options(self) -> dict[str, Any]:
        """The options for `make_trainer`, which unlike a trainer can go to another process."""
        return self.config.trainer.as_dict()

    def _set_seed(self) -> None:
        """Skip global seeding: every random draw derives a seed of its own."""


def make_trainer(options: dict[str, Any]) -> FederatedTrainer:
    for name in ("logger", "steps"):
        value = options[name]
        if value and value is not True:
            specs = value if isinstance(value, list) else [value]
            options = {**options, name: [_to_blueprint(spec)() for spec in specs]}
    return FederatedTrainer(**options)


def _to_blueprint(parsed: Namespace | dict[str, Any]) -> Blueprint:
    spec = parsed.as_dict() if isinstance(parsed, Namespace) else parsed
    return Blueprint(spec["class_path"], **spec.get("init_args", {}), **spec.get("dict_kwargs", {}))


def _list_choices(kind: type) -> str:
    if kind is nn.Module:
        return NETWORKS
    return ", ".join(
        name
        for name, cls in _PUBLIC_CLASSES.items()
        if isinstance(cls, type) and issubclass(cls, kind) and cls is not kind
    )


def _explain_error(error: BaseException) -> str:
    """Return the text of a `UserError` behind the error, or else improve the parser's text."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        return str(cause)
    message = re.sub(r"\n\s*\n", "\n", str(error).strip())
    for option, kind in CLASS_OPTIONS.items():
        if f'key "{option}"' in message and "import path" in message:
            name = message.rpartition(": ")[2].strip()
            return f"--{option} takes {_list_choices(kind)} or a class path, not {name}."
    joint_options = {option.name for option in fields(JointTransition)}
    refused = re.search(r"Auto.*?'(\w+)[.']", message, re.DOTALL)
    if refused and refused[1] in joint_options - {option.name for option in fields(Auto)}:
        return f"Auto has no option --method.{refused[1]}. Give --method JointTransition too."
    return (
        f"{message}\nSee `fedbeat fit --help`, and `fedbeat fit --method.help NAME` for a method."
    )
