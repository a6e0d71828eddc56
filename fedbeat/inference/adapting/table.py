"""What `adapt` found, for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from fedbeat.data.source import listed
from fedbeat.inference.adapting.adapt import LEAST_ROWS, Choice
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.reports.terminal import print_table


def print_choices(choices: Mapping[str, Choice]) -> None:
    compared = {client: own for client, own in choices.items() if own.gain}
    if compared:
        shown = islice(compared.items(), MAX_CLIENTS_SHOWN)
        print_table(
            ["client", "model", "accuracy", "log loss", "gain over joint", ""],
            (row for client, own in shown for row in _rows(client, own)),
        )
        print("On rows that no model trained on, with 95% intervals. The gain is in log loss.")
    better = {c: own.gain["alone"].value < 0 for c, own in compared.items() if own.is_clear}
    findings = {
        "Joining is better than training alone for": [c for c in better if better[c]],
        "Training alone is better than the joint model for": [c for c in better if not better[c]],
        "The rows are too few, or the two too alike, to tell for": [
            c for c in compared if c not in better
        ],
        f"With too few rows to compare at all, under {LEAST_ROWS} unseen and trusted ones": [
            client for client in choices if client not in compared
        ],
    }
    for finding, clients in findings.items():
        if clients:
            print(f"{finding}: {listed(clients, len(clients))}.")
    kept = Counter(own.kept for own in choices.values())
    counts = ", ".join(f"{model} for {count:,}" for model, count in kept.most_common())
    print(f"Kept: {counts}. `predict` and `export` use that with --client NAME.")


def _rows(client: str, own: Choice) -> Iterator[list[str]]:
    for model, accuracy in own.accuracy.items():
        yield [
            f"{client} ({own.rows:,} rows)" * (model == "joint"),
            model,
            accuracy.format(".0%"),
            f"{own.log_loss[model].value:.3f}",
            own.gain[model].format("+.3f") if model in own.gain else "",
            "kept" * (model == own.kept),
        ]
