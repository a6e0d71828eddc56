"""`fedbeat test`."""

from fedbeat.cli.arguments import config_flags_of_run
from fedbeat.cli.command import make_parser
from fedbeat.cli.experiment import Experiment
from fedbeat.errors import require
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.reports.terminal import print_test
from fedbeat.review.evaluation import evaluate_at_site
from fedbeat.runs.run import Run


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(
        command,
        epilog="Flags of `fit` may follow, such as --data.test PATH or --trainer.accelerator cpu.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="The run's folder.")
    parser.add_argument("--stage", help="Score this stage's model, not the one handed over.")
    args, overrides = parser.parse_known_args(arguments)
    experiment = Experiment([*config_flags_of_run(args.run), *overrides])
    method, data, network = experiment.parts
    run = Run(args.run)
    if run.data["role"] == "site":
        require(not args.stage, "A site scores the model that was handed over. Leave out --stage.")
        print("On the test data:" if data.test else "On the site's held-out rows:")
        print_test(run, evaluate_at_site(TrainedModel(run), data), "model")
        return
    metrics = experiment.trainer.test(method, data, network, run_dir=args.run, stage=args.stage)
    if experiment.trainer.fabric.is_global_zero:
        print_test(run, metrics)
