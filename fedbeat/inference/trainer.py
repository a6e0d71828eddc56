"""`fedbeat.FederatedTrainer`: the loop's trainer, with the steps that use a finished model."""

from collections.abc import Sequence
from typing import Any

from fedbeat.data.options import FederatedData
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job
from fedbeat.federation.stage import Method, Stage
from fedbeat.federation.trainer import StageTrainer
from fedbeat.inference.adapting.pending import adapt_pending
from fedbeat.inference.metrics import score_outputs
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.metrics import Metrics
from fedbeat.runs.run import Run


class FederatedTrainer(StageTrainer):
    __doc__ = StageTrainer.__doc__

    def _after_fit(self, run: Run, data: FederatedData, method: Method) -> None:
        """Adapt again the clients that an earlier run had adapted."""
        adapt_pending(run, data, method)

    def _score(
        self, stages: Sequence[Stage[Any]], job: Job, folder: RunFolder, federation: Federation
    ) -> Metrics:
        """Return test metrics, from the stored network if a stage's state cannot be read."""
        if all(folder.result(stage.name, None) is not None for stage in stages):
            return super()._score(stages, job, folder, federation)
        model = TrainedModel(folder.run)
        test = job.population.test
        assert test is not None
        outputs = model.apply(model.network(), test.with_targets())
        return score_outputs(model.target, [(outputs, test.labels)])
