"""A bar with the time left, for preparing inputs that takes a while."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def with_progress(steps: Iterable[T], count: int, title: str) -> Iterable[T]:
    """Show a bar while the steps are iterated, on a terminal only, and remove it afterwards."""
    console = Console(stderr=True)
    return (
        track(steps, title, count, console=console, transient=True)
        if console.is_terminal
        else steps
    )
