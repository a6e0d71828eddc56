"""Training the local model: a method on the rows of one client alone."""

from dataclasses import replace
from functools import partial

from fedbeat.data.description.exchange import describe_checks
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.federation.job import Job
from fedbeat.federation.launching import open_simulation, run_stages
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import StageTrainer
from fedbeat.files import create_private_folder
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.runs.choices import adapted_folder
from fedbeat.runs.compatibility import require_same_run
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.lock import locked


def train_alone(joint: TrainedModel, method: Method, client_data: Population) -> TrainedModel:
    """Train the local model of the one client in `client_data`, or open it if it is stored.

    The model keeps the joint run's classes, columns and scaling, so both take the same inputs.
    """
    ((client, holdings),) = client_data.clients.items()
    description = replace(
        joint.description,
        sizes={client: len(holdings.train)},
        held_out=len(holdings.holdout),
        client_tests=False,
        hides_sizes=False,
        releases=(),
        **describe_checks(client_data.check_sums(client)),
    )
    config = joint.run.config
    trainer = StageTrainer(devices=1, progress=False)
    data = FederatedData.from_plain(config["data"])
    network, seed = config["network"], config["seed_everything"]
    job = Job.prepare(method, data, network, seed, trainer.recorded, client_data, description)
    path = adapted_folder(joint.run, client) / "alone"
    folder = RunFolder(path, job.config, job.facts(), job.stages)
    stages = [stage for stage in job.stages if stage.is_wanted and not stage.is_yardstick]
    create_private_folder(path)  # A model of one client's rows may reveal those rows.
    with locked(path), capture_warnings():
        require_same_run(folder)
        if not folder.is_complete():
            folder.open(None, [], {"labels": None, "is_bound": False})
            run_stages(trainer, folder, stages, partial(open_simulation, trainer, job, folder))
    return TrainedModel(folder.run)
