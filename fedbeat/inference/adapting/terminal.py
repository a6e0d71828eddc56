"""Printing the results of `adapt`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from fedbeat.inference.adapting.adapt import MIN_ROWS, Choice
from fedbeat.listing import format_list
from fedbeat.reports.metric_names import format_metric, metric_title
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.reports.terminal import print_table

JOINT_IS_BETTER = "Joining is better than training alone for"
ALONE_IS_BETTER = "Training alone is better than the joint model for"
UNCLEAR = "The rows are too few, or the two models too alike, to tell which is better for"
NOT_COMPARED = (
    f"There are too few rows to compare at all (under {MIN_ROWS} unseen, trusted ones) for"
)


def print_choices(choices: Mapping[str, Choice]) -> None:
    compared = {client: choice for client, choice in choices.items() if choice.gain}
    if compared:
        shown = islice(compared.items(), MAX_CLIENTS_SHOWN)
        first = next(iter(compared.values()))
        loss = "log loss" if first.accuracy else "loss"
        print_table(
            ["client", "model", metric_title(first.metric), loss, "gain over joint", ""],
            (row for client, choice in shown for row in _table_rows(client, choice)),
        )
        print(f"On rows that no model trained on, with 95% intervals. The gain is in {loss}.")
        if any(choice.is_by_beliefs for choice in compared.values()):
            print("The labels are as the run has corrected them, which flatters the joint model.")
    clients_by_finding: dict[str, list[str]] = {}
    for client, choice in choices.items():
        clients_by_finding.setdefault(_finding(choice), []).append(client)
    for finding in (JOINT_IS_BETTER, ALONE_IS_BETTER, UNCLEAR, NOT_COMPARED):
        if clients := clients_by_finding.get(finding):
            print(f"{finding}: {format_list(clients)}.")
    kept = Counter(choice.kept for choice in choices.values())
    counts = ", ".join(f"{model} for {count:,}" for model, count in kept.most_common())
    print(f"Kept: {counts}. `predict` and `export` use that with --client NAME.")


def _finding(choice: Choice) -> str:
    if not choice.gain:
        return NOT_COMPARED
    if not choice.is_clear:
        return UNCLEAR
    return JOINT_IS_BETTER if choice.gain["alone"].value < 0 else ALONE_IS_BETTER


def _table_rows(client: str, choice: Choice) -> Iterator[list[str]]:
    for model, loss in choice.log_loss.items():
        yield [
            f"{client} ({choice.rows:,} rows)" if model == "joint" else "",
            model,
            choice.accuracy[model].format(".0%")
            if choice.accuracy
            else format_metric(choice.metric, choice.scores[model]),
            f"{loss.value:.3f}",
            choice.gain[model].format("+.3f") if model in choice.gain else "",
            "kept" if model == choice.kept else "",
        ]
