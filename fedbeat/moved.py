"""Module paths that a release showed to users, and that keep importing after a move."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "data.augment": "data.inputs.augment",
    "data.availability": "data.simulation.availability",
    "data.federated": "data.options",
    "data.noise": "data.simulation.noise",
    "data.splits": "data.simulation.splits",
    "data.tokenizer": "data.inputs.text",
    "federation.weights": "federation.aggregation.merging",
    "methods.averaging": "methods.stages.averaging",
    "methods.building": "methods.stages.building",
    "methods.consensus": "methods.stages.consensus",
    "methods.personal": "methods.stages.personal",
    "using": "inference",
    "using.audit": "inference.audit",
    "using.export": "inference.export",
    "using.predictor": "inference.predictor",
}


class MovedModules(MetaPathFinder, Loader):
    """Importing an old path gives the very module that the new path gives."""

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        package, _dot, name = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == "fedbeat" and name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("fedbeat.")]
        sys.modules[module.__name__] = import_module(f"fedbeat.{new}")
