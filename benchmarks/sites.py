"""Ten real sites with ResNet-18 on the loopback, beside the same run in simulation.

    python -m benchmarks.sites

The sites are small, so that the transport shows. Bytes on the wire are not measured apart. Sites
use secure sums, which round, so their weights are compared with a simulation that does too.
"""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch

import fedbeat as fb
from benchmarks.parties import ONE_THREAD, free_port, run_together

SITES, SAMPLES = 10, 32
OPTIONS = "--method FedAvg --method.train.rounds 7 --method.train.epochs 1 --network ResNet18"


def main() -> None:
    x = np.random.default_rng(0).integers(256, size=(SITES * SAMPLES, 32, 32, 3), dtype=np.uint8)
    y, client = np.arange(len(x)) % 10, np.arange(len(x)) // SAMPLES
    address = f"--address localhost:{free_port()} {ONE_THREAD}"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "all.npz"), x=x, y=y, client=client)
        for site in range(SITES):
            np.savez(Path(folder, f"{site}.npz"), x=x[client == site], y=y[client == site])
        fit = f"fit --data.source all.npz {OPTIONS}"
        run_together(folder, f"{fit} --run_dir simulation")
        run_together(folder, f"{fit} --trainer.privacy.secure true --run_dir secure_simulation")
        run_together(
            folder, f"keys {' '.join(map(str, range(SITES)))} --host localhost --output keys"
        )
        run_together(
            folder,
            f"serve {address} --keys keys/coordinator {OPTIONS} --run_dir sites",
            *(
                f"join {address} --keys keys/{n} --name {n} --data.source {n}.npz"
                for n in range(SITES)
            ),
        )
        runs = [fb.Run(Path(folder, name)) for name in ("simulation", "secure_simulation", "sites")]
        for run in runs:
            seconds = median(row["seconds"] for row in run.metrics)
            down, up = (run.metrics[1][name] / 1e6 for name in ("bytes_down", "bytes_up"))
            print(f"{run.path.name}: {seconds:.1f} s a round, {down:.1f} MB down, {up:.1f} MB up")
        first, second = (torch.load(run.checkpoint("train"))["state_dict"] for run in runs[1:])
        print("Equal weights:", all(torch.equal(first[name], second[name]) for name in first))


if __name__ == "__main__":
    main()
