"""Running fedbeat as a user does, in ways that work with the code of every release."""

import json
import socket
from contextlib import contextmanager

import fedbeat as fb
from fedbeat.cli.main import main
from tests.forks import Fork

ONE_THREAD = "--trainer.devices 1 --trainer.threads 1"
INTERRUPTED = 130
TIMEOUT_SECONDS = 600


class Stop:
    """A callback that presses Ctrl-C after so many rounds, of one stage or of any."""

    def __init__(self, after: int, stage: str | None = None):
        self.left, self.stage = after, stage

    def on_round_end(self, row):
        self.left -= self.stage in (None, row["stage"])
        if not self.left:
            raise KeyboardInterrupt


def stop(after, stage=None):
    """Return the flag that stops a run."""
    callback = {"class_path": f"{__name__}.Stop", "init_args": {"after": after, "stage": stage}}
    return f"--trainer.callbacks {json.dumps(callback, separators=',:')}"


def run(line, status=0):
    try:
        main(line.split())
    except SystemExit as exit:
        assert exit.code == status, line


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def started(*lines):
    """Start a process for each command line, and kill those that are left at the end."""
    processes = [Fork(*line.split()) for line in lines]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            print(process.stdout.read())
            process.wait()


def federate(prefix, flags_by_site, coordinator_flags="", status=0):
    """Run a coordinator to its end, and its sites for as long. Their folders share a prefix."""
    shared = f"--address {free_address()} --trainer.threads 1"
    serve = f"serve --sites {len(flags_by_site)} --run_dir {prefix}coordinator {coordinator_flags}"
    joins = [f"join {flags} --run_dir {prefix}{site}" for site, flags in flags_by_site.items()]
    with started(*(f"{line} {shared}" for line in (serve, *joins))) as (coordinator, *sites):
        assert coordinator.wait(TIMEOUT_SECONDS) == status
        assert status or not any(site.wait(TIMEOUT_SECONDS) for site in sites)


def predictions(run_dir, inputs, client=None):
    """Return each row's probabilities, its value and interval, or its risk and survival."""
    predictor = fb.Predictor(run_dir, client)
    if predictor.classes:
        return predictor.probabilities(inputs).round(6).tolist()
    options = {"times": [20]} if fb.Run(run_dir).target == "survival" else {}
    rows = predictor(inputs, **options)
    return [[cell for cell in row.values() if isinstance(cell, float)] for row in rows]


def audited(run_dir):
    """Return the audit's columns `row`, `label` and `score`, in the order of the source."""
    rows = sorted(fb.audit(run_dir).rows, key=lambda row: row["row"])
    return {
        "row": [row["row"] for row in rows],
        "label": [row["label"] for row in rows],
        "score": [round(row["score"], 6) for row in rows],
    }
