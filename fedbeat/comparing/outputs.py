"""Write the tables and plots in a comparison's folder, without replacing a user's files."""

import json
import logging
from pathlib import Path

from fedbeat.errors import require
from fedbeat.files import atomic_write, slug
from fedbeat.overwriting import Outputs
from fedbeat.reports.comparison import MANIFEST, Comparison
from fedbeat.reports.sections import PLOT_FORMATS, SECTION_NOTES, plot_files
from fedbeat.reports.table_formats import TABLE_FILES, write_tables
from fedbeat.runs.migration import has_receipts
from fedbeat.runs.run import read_stamped

log = logging.getLogger(__name__)

PLOTS_FOLDER = "plots"
BACKUP_FOLDER = "earlier-tables"


def prepare_folder(folder: Path, overwrite: bool) -> None:
    """Raise `UserError` if the comparison would replace a file that must be kept.

    If the folder predates receipts, any table or plot may have been edited, so all are moved aside.
    """
    existing = _existing_outputs(folder)
    manifest_path = folder / MANIFEST
    manifest = read_stamped(manifest_path, json.loads) if manifest_path.exists() else None
    if manifest is None or has_receipts(manifest):
        Outputs("compare", overwrite, folder).require_replaceable(*existing)
    elif existing:
        backup = folder / BACKUP_FOLDER
        moves = {path: backup / path.name for path in existing}
        require(
            not any(map(Path.exists, moves.values())),
            f"{backup} already holds tables or plots. Move it elsewhere.",
        )
        backup.mkdir(exist_ok=True)
        for path, target in moves.items():
            path.rename(target)
        log.info("An earlier release's tables and plots are now in %s.", backup)


def write_outputs(comparison: Comparison, folder: Path, overwrite: bool) -> None:
    """Write the comparison's tables and plots, each with a receipt."""
    outputs = Outputs("compare", overwrite, folder)
    outputs.require_replaceable(*_existing_outputs(folder))
    with outputs.replacing(*(folder / name for name in TABLE_FILES)):
        write_tables(comparison, folder)
    for name, content in plot_files(comparison):
        path = folder / PLOTS_FOLDER / name
        with outputs.replacing(path), atomic_write(path) as file:
            file.write(content)


def _existing_outputs(folder: Path) -> list[Path]:
    """Return the files in the folder whose names a comparison may write to."""
    plots = [
        f"{PLOTS_FOLDER}/{slug(title)}*.{file_format}"
        for title in SECTION_NOTES
        for file_format in PLOT_FORMATS
    ]
    return [path for pattern in (*TABLE_FILES, *plots) for path in folder.glob(pattern)]
