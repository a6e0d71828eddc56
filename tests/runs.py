"""Small runs, and ways to look at them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.visit import Workplace

ROOT = Path(__file__).parent.parent
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fit(method, data, network=None, callbacks=None, trainer=None, **options):
    settings = {"accelerator": "cpu", "progress": False, "callbacks": callbacks, **(trainer or {})}
    return fb.FederatedTrainer(**settings).fit(method, data, network, **options)


def workplace_of(population, description):
    fabric = fb.FederatedTrainer("cpu").fabric
    return Workplace(fabric, Speedups(fabric.device), population, description, Path(), 0)


def small_fedbeat(**options):
    plan = fb.Plan(rounds=3, batch_size=16, lr=0.03)
    defaults = {"warmup": plan, "estimate": plan, "correct": plan, "threshold": 0.12, "ensemble": 2}
    return fb.FedBeat(**{**defaults, **options})


def small_fedmd(**options):
    plan = fb.Plan(rounds=2, optimizer="Adam", lr=0.003)
    participants = [
        fb.Participant("SmallCNN"),
        fb.Participant(fb.Blueprint("MLP", dropout=0.2), plan={"optimizer": "SGD", "lr": 0.05}),
    ]
    plans = dict.fromkeys(("public", "private", "collaborate", "digest", "pooled"), plan)
    return fb.FedMD(**{"participants": participants, **plans, "alignment": 30, **options})


def weights(run_dir):
    """Every tensor of every final checkpoint's state dict, by file and name."""
    folder = Path(getattr(run_dir, "path", run_dir))
    found = {
        (str(path.relative_to(folder)), name): tensor
        for path in folder.rglob("final.ckpt")
        for name, tensor in torch.load(path, weights_only=True).get("state_dict", {}).items()
    }
    assert found
    return found


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def figures_by_round(run_dir):
    rows = fb.Run(getattr(run_dir, "path", run_dir)).metrics
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, program=("-m", "fedbeat"), within=(), cwd=None):
    """Start the real command in a process group of its own."""
    return subprocess.Popen(
        [*within, sys.executable, *program, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status, output
    return output


def killed(run, stage, round, task):
    """Call `run(callbacks)` in a child, which gets SIGKILL after two replies in that round."""
    child = os.fork()
    if child == 0:
        try:
            run([Signal(stage, round, task)])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


class Signal:
    """A callback that signals its own process in the middle of a round."""

    def __init__(self, stage: str, round: int, task: str, name: str = "SIGKILL"):
        self.target, self.name = (stage, round, task), name
        self.round, self.replies = 0, 0

    def on_stage_start(self, stage, rounds, done):
        self.round = done + 1

    def on_round_end(self, row):
        self.round += 1

    def on_message(self, stage, task, client, sent, reply):
        self.replies += (stage, self.round, task) == self.target
        if self.replies == 2:
            self.replies += 1
            # Ctrl-C goes to the whole group of processes.
            send = os.killpg if self.name == "SIGINT" else os.kill
            send(os.getpid(), getattr(signal, self.name))


class Wiretap:
    """A callback that keeps every message."""

    def __init__(self):
        self.messages = []

    def on_message(self, stage, task, client, sent, reply):
        self.messages.append((stage, task, client, sent, reply))

    def of(self, stage, task):
        return [each[2:] for each in self.messages if each[:2] == (stage, task)]
