"""The tables and plots in a comparison's folder, which replace no file of the user's."""

import json
import logging
from pathlib import Path

from fedbeat.errors import require
from fedbeat.files import slug, whole
from fedbeat.overwriting import Outputs
from fedbeat.reports.comparison import MANIFEST, Comparison
from fedbeat.reports.exports import TABLE_FILES, write_tables
from fedbeat.reports.sections import PLOT_FORMATS, empty_sections, plot_files
from fedbeat.runs.run import read_stamped

log = logging.getLogger(__name__)

PLOTS, EARLIER = "plots", "earlier-tables"
FIRST_FORMAT_WITH_RECEIPTS = 3


def make_room(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which the comparison would replace a file that must be kept.

    Earlier formats have no receipts, so their tables and plots may be edited, and are set aside.
    """
    existing, manifest = _existing_outputs(folder), folder / MANIFEST
    stored = read_stamped(manifest, json.loads) if manifest.exists() else None
    if stored is None or stored["format_version"] >= FIRST_FORMAT_WITH_RECEIPTS:
        Outputs("compare", overwrite, folder).require_replaceable(*existing)
    elif existing:
        moves = {path: folder / EARLIER / path.name for path in existing}
        require(not any(map(Path.exists, moves.values())), f"Move {folder / EARLIER} elsewhere.")
        (folder / EARLIER).mkdir(exist_ok=True)
        for path, target in moves.items():
            path.rename(target)
        log.info("An earlier release's tables and plots are now in %s.", folder / EARLIER)


def write_outputs(comparison: Comparison, folder: Path, overwrite: bool) -> None:
    outputs = Outputs("compare", overwrite, folder)
    outputs.require_replaceable(*_existing_outputs(folder))
    with outputs.replacing(*(folder / name for name in TABLE_FILES)):
        write_tables(comparison, folder)
    for name, content in plot_files(comparison):
        path = folder / PLOTS / name
        with outputs.replacing(path), whole(path) as file:
            file.write(content)


def _existing_outputs(folder: Path) -> list[Path]:
    """List the files there under names that a comparison may write."""
    plots = [
        f"{PLOTS}/{slug(section.title)}*.{kind}"
        for section in empty_sections()
        for kind in PLOT_FORMATS
    ]
    return [path for pattern in (*TABLE_FILES, *plots) for path in folder.glob(pattern)]
