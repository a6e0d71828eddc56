"""The time of `fedbeat report` beside that of `fit`, as whole commands. See docs/performance.md.

python -m benchmarks.report FLAGS_OF_FIT...
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.timing import Seconds, clock, cpu, typical

REPEATS = 3


def time_command(*arguments: str) -> Seconds:
    used, began = sum(os.times()[:4]), time.perf_counter()
    subprocess.run([sys.executable, "-m", "fedbeat", *arguments], check=True, capture_output=True)
    return Seconds(sum(os.times()[:4]) - used, time.perf_counter() - began)


def main(flags: list[str], repeats: int = REPEATS) -> None:
    fits, reports = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            fits.append(time_command("fit", *flags, "--run_dir", f"{folder}/run"))
            reports.append(time_command("report", f"{folder}/run", "--output", f"{folder}/r.html"))
    for name, kind in {"CPU": cpu, "clock": clock}.items():
        ratio = sum(map(kind, reports)) / sum(map(kind, fits))
        print(
            f"{name}: fit {typical(fits, kind)} s, report {typical(reports, kind)} s, {ratio:.2f}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
