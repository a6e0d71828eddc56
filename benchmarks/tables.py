"""Results as Markdown tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median


def ratio(own: Iterable[object], base: Iterable[object], figure: Callable[..., float]) -> str:
    """The median of the ratios within each repeat, and their range."""
    ratios = [figure(a) / figure(b) for a, b in zip(own, base, strict=True)]
    return "1" if own is base else f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def print_table(header: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    lines = [["", *header], ["---", *["--:"] * len(header)], *([n, *r] for n, r in rows.items())]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n", flush=True)
