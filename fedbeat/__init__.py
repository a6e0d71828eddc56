"""Federated learning with noisy labels and different networks, on PyTorch Lightning.

To read the code, start at methods/fedbeat.py or methods/fedmd.py. Both run on federation/loop.py.
"""

import pkgutil
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# The public API, by the module that defines it. Names load on first use, since torch is slow to.
_EXPORTS = {
    "inference.adapting.adapt": ["adapt"],
    "blueprint": ["Blueprint"],
    "comparing.compare": ["compare"],
    "errors": ["UserError"],
    "data.inputs.augment": ["Augment"],
    "data.simulation.availability": ["Absence", "Availability"],
    "data.simulation.by_client": ["ByClient", "ClientRates"],
    "data.description.description": ["Description"],
    "data.options": ["FederatedData"],
    "data.simulation.confusable": ["Confusable"],
    "data.simulation.noise": [
        "Given",
        "InstanceDependent",
        "Noise",
        "PairFlip",
        "Symmetric",
    ],
    "data.schema": ["Schema"],
    "data.samples": ["Samples"],
    "data.simulation.splits": [
        *["BalancedIID", "ByField", "ByWorker", "Dirichlet", "DirichletByClass", "IID"],
        *["LongTail", "SomeClasses", "SortedUsers", "Split"],
    ],
    "data.inputs.text": ["Text"],
    "federation.client.visit": ["Client"],
    "federation.message": ["Message"],
    "federation.plan": ["Plan"],
    "privacy.options": ["Privacy"],
    "federation.server": ["Server"],
    "federation.stage": ["Method", "Stage"],
    "inference.trainer": ["FederatedTrainer"],
    "federation.aggregation.merging": ["WeightedMean", "weights_of"],
    "methods.stages.averaging": ["Averaging", "GlobalModel"],
    "methods.auto": ["Auto"],
    "methods.baselines.boosted_trees": ["BoostedTrees"],
    "methods.glm": ["GLM"],
    "methods.calibrated": ["Calibrated"],
    "networks.additive": ["Additive"],
    "networks.blend": ["Blend"],
    "networks.stack": ["Stack"],
    "learners.learner": ["Learner", "Query"],
    "methods.baselines.co_teaching": ["CoTeaching"],
    "methods.baselines.scaffold": ["SCAFFOLD"],
    "federation.aggregation.step": ["Step"],
    "methods.baselines.bltm": ["BLTM"],
    "methods.stages.building": ["network_for"],
    "methods.stages.consensus": ["Consensus"],
    "methods.baselines.fedavg": ["FedAvg"],
    "methods.fedbeat": ["FedBeat"],
    "methods.baselines.fedcorr": ["FedCorr"],
    "methods.baselines.fedelc": ["FedELC"],
    "methods.baselines.fednoro": ["FedNoRo"],
    "methods.baselines.rhfl": ["RHFL"],
    "methods.fedmd": ["FedMD"],
    "methods.baselines.fedprox": ["FedProx"],
    "methods.baselines.gce": ["GCE"],
    "methods.joint_transition": ["JointTransition"],
    "methods.baselines.local": ["Local"],
    "methods.baselines.oracle": ["Oracle"],
    "methods.stages.participants": ["Participant"],
    "methods.baselines.pooled": ["Pooled"],
    "methods.baselines.sce": ["SCE"],
    "methods.baselines.true_labels": ["TrueLabels"],
    "modules.classifier": ["Classifier"],
    "modules.corrected_classifier": ["CorrectedClassifier"],
    "modules.distill_student": ["DistillStudent"],
    "modules.joint_classifier": ["JointClassifier"],
    "modules.losses": [
        "GeneralisedCrossEntropy",
        "LogitAdjustedCrossEntropy",
        "SymmetricCrossEntropy",
    ],
    "modules.mixup_classifier": ["MixupClassifier"],
    "modules.noisy_classifier": ["NoisyClassifier"],
    "modules.supervised": ["Supervised"],
    "modules.transition_estimator": ["TransitionEstimator"],
    "networks.heads": ["DenseHead", "LowRankHead"],
    "networks.images": ["FedAvgCNN", "ResNet18", "ResNet34", "SmallCNN"],
    "networks.mlp": ["MLP"],
    "networks.pretrained": ["FineTuned"],
    "networks.texts": ["TextBag", "TextLinear", "TextLSTM", "TextMLP"],
    "reports.comparison": ["Comparison"],
    "reports.report": ["report"],
    "runs.run": ["Run"],
    "review.audit": ["audit"],
    "estimators": ["FederatedClassifier", "FederatedRegressor"],
    "inference.explaining.importance": ["explain"],
    "inference.export": ["export"],
    "inference.predictor": ["Predictor"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
# Where a class that is not public may be, if a stored run names it.
_STORED_PACKAGES = ("networks", "modules", "methods")

__all__ = sorted([*_HOMES, "plots"])


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("fedbeat.plots")
    if name in _HOMES:
        return getattr(import_module(f"fedbeat.{_HOMES[name]}"), name)
    if name[:1].isupper() and (stored_class := _find_stored_class(name)):
        return stored_class
    raise AttributeError(f"module 'fedbeat' has no attribute '{name}'")


def _find_stored_class(name: str) -> type | None:
    """Return the class that a run stores as `fedbeat.<name>`, whichever module now defines it."""
    for package_name in _STORED_PACKAGES:
        package = import_module(f"fedbeat.{package_name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            candidate = getattr(import_module(module.name), name, None)
            if isinstance(candidate, type) and candidate.__module__ == module.name:
                return candidate
    return None


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
