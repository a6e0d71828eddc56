"""A run's method, trained again on one client's samples alone."""

from dataclasses import replace
from functools import partial

from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.federation.job import Job
from fedbeat.federation.launching import open_simulation, run_stages
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import StageTrainer
from fedbeat.files import create_private_folder
from fedbeat.inference.trained import Trained
from fedbeat.notices import capture_warnings
from fedbeat.runs.choices import adapted_folder
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.lock import locked
from fedbeat.runs.sameness import require_same_run


def trained_alone(joint: Trained, method: Method, own: Population) -> Trained:
    """It keeps the joint run's classes, columns and scaling, so both take the same inputs."""
    ((client, holdings),) = own.clients.items()
    sizes, held_out = {client: len(holdings.train)}, len(holdings.holdout)
    description = replace(
        joint.description,
        sizes=sizes,
        held_out=held_out,
        client_tests=False,
        hides_sizes=False,
        releases=(),
    )
    config, trainer = joint.run.config, StageTrainer(devices=1, progress=False)
    data, seed = FederatedData.from_plain(config["data"]), config["seed_everything"]
    job = Job.prepare(method, data, config["network"], seed, trainer.recorded, own, description)
    path = adapted_folder(joint.run, client) / "alone"
    folder = RunFolder(path, job.config, job.facts(), job.stages)
    wanted = [stage for stage in job.stages if stage.is_wanted and not stage.is_yardstick]
    create_private_folder(path)  # A model of one client's rows may give them away.
    with locked(path), capture_warnings():
        require_same_run(folder)
        if not folder.is_complete():
            folder.open(None, [], {"labels": None, "is_bound": False})
            run_stages(trainer, folder, wanted, partial(open_simulation, trainer, job, folder))
    return Trained(folder.run)
