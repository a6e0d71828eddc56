"""Short tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbeat.results.run import Run

MOST_CLIENTS_SHOWN = 32
TITLES = {
    "test_accuracy": "test\naccuracy",
    "median_client_accuracy": "median\nclient",
    "holdout_agreement": "held-out\nagreement",
    "extracted": "extracted",
    "pseudo_label_accuracy": "extracted\nright",
    "transition_error": "error of T",
}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print cells as they are: a name from the user's data is never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def cell(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name.endswith(("accuracy", "agreement", "rate")):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def print_run(run: Run) -> None:
    """A row per stage and, where clients have models of their own, a row per client."""
    summary = run.summary
    stages = summary["stages"]
    _print_rows("stage", stages, TITLES)
    by_client: dict[str, dict[str, float]] = {}
    for name, stage in stages.items():
        for client, own in stage["clients"].items():
            if "test_accuracy" in own:
                by_client.setdefault(client, {})[name] = own["test_accuracy"]
    if 0 < len(by_client) <= MOST_CLIENTS_SHOWN:
        clients = [name for name in run.data["clients"] if name in by_client]
        rows = ([c, *(cell("accuracy", by_client[c].get(s)) for s in stages)] for c in clients)
        print_table(["client", *stages], rows)
    if summary["noise_rate"] is not None:
        print(f"{summary['noise_rate']:.1%} of the training labels are wrong.")
    print(f"{summary['method']} trained for {summary['seconds']:.0f} s. The run is in {run.path}")


def print_figures(overall: Mapping[str, float], clients: Mapping[str, Mapping[str, float]]) -> None:
    rows = {**(clients if len(clients) <= MOST_CLIENTS_SHOWN else {}), "(all)": overall}
    titles = {**TITLES, "client_accuracy": "on own test data", "test_loss": "test loss"}
    _print_rows("client", rows, titles)


def _print_rows(
    first: str, rows: Mapping[str, Mapping[str, Any]], titles: Mapping[str, str]
) -> None:
    names = [name for name in titles if any(row.get(name) is not None for row in rows.values())]
    cells = ([label, *(cell(name, row.get(name)) for name in names)] for label, row in rows.items())
    print_table([first, *(titles[name] for name in names)], cells)
