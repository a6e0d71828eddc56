"""`fedbeat fit`, and the commands that run one stage."""

import shlex

from fedbeat.cli.arguments import stored_config_flags
from fedbeat.cli.command import COMMANDS, STAGES
from fedbeat.cli.ending import print_ending
from fedbeat.cli.experiment import Experiment
from fedbeat.cli.update_output import print_update
from fedbeat.federation.trainer import new_run_dir
from fedbeat.reports.terminal import print_run


def main(command: str, arguments: list[str]) -> None:
    experiment = Experiment(
        [*stored_config_flags(arguments), *arguments],
        method=STAGES[command][0] if command in STAGES else None,
        prog=f"fedbeat {command}",
        description=COMMANDS[command],
    )
    method, data, network = experiment.parts
    config = experiment.config
    resume_command = ["fedbeat", command, *arguments]
    if config.run_dir is None:
        config.run_dir = str(new_run_dir(method))
        resume_command += ["--run_dir", config.run_dir]
    try:
        run = experiment.trainer.fit(
            method,
            data,
            network,
            seed=config.seed_everything,
            run_dir=config.run_dir,
            from_run=config.from_run,
            stage=None if command == "fit" else command,
            init_from=config.init_from,
        )
    except KeyboardInterrupt:
        advice = f"Every finished round is kept. To go on:\n  {shlex.join(resume_command)}"
        raise KeyboardInterrupt(advice) from None
    if experiment.trainer.fabric.is_global_zero:
        print_run(run)
        if config.init_from:
            print_update(run.path, config.init_from)
        print_ending(run)
