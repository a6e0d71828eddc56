"""Loading again the data that a finished run was trained on."""

from dataclasses import replace

from fedbeat.data.options import FederatedData, Place
from fedbeat.data.pipeline import load
from fedbeat.data.population import Population
from fedbeat.data.readers.dispatch import is_available
from fedbeat.data.verdicts.history import History
from fedbeat.errors import require
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.runs.run import Run


def stored_data_options(run: Run, source: Place | None) -> FederatedData:
    """Return the run's data options, with another `source` if the data has moved.

    They name no mapping, so the run's own copy applies, whatever has become of the file.
    """
    data = FederatedData.from_plain(run.config["data"])
    return replace(data, source=data.source if source is None else source, mapping=None)


def load_run_data(model: TrainedModel, data: FederatedData | Place | None = None) -> Population:
    """Load the data of all clients in a simulation, or of the one site in a site's folder.

    A mere source is read with the run's options.
    """
    if not isinstance(data, FederatedData):
        data = stored_data_options(model.run, data)
    was_python_object = isinstance(data.source, str) and data.source.startswith("<")
    require(  # For a Python object, `load` has a message.
        is_available(data.source) or was_python_object,
        f"The run's data is not at {data.source}. Say where it is now with --data.source.",
    )
    seed, site = model.run.summary["seed"], model.run.data.get("site")
    history = History(model.run, is_resumed=True)
    population = load(data, seed, site, history=history)
    population = population.as_described(model.description)
    require(
        set(population.clients) <= set(model.clients) or not model.is_personal,
        f"{population.source.name} has other clients than those of {model.run.path}, where "
        "each client has a model of its own.",
    )
    return population


def is_unchanged(model: TrainedModel, population: Population) -> bool:
    """Return whether `population` comes from the very source that the run was trained on."""
    return population.fingerprint["data.source"] == model.run.data["fingerprint"]["data.source"]
