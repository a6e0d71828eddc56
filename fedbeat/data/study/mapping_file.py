"""Reading the files that `--data.mapping` names, and writing lines for them."""

import re
from collections.abc import Mapping
from pathlib import Path

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.study.document import Entry, in_double_quotes, read_document
from fedbeat.data.study.mapping import ColumnMapping, Mappings, SiteMapping
from fedbeat.data.study.schema_file import DATE_FORMATS
from fedbeat.errors import require

MappingOption = str | Path | Mapping[str, str | Path] | None

KEYS = ("from", "gaps", "values", "scale", "shift", "format", "absent", "accept")
# Words that need no quotes within YAML's braces.
PLAIN_WORD = re.compile(r"-?\w([\w./ -]*\w)?")


def read_mappings(option: MappingOption, stored: Mappings) -> Mappings:
    """Read a file, a folder with a file for each client, or a dict from client to file.

    A run's `stored` mappings apply if there is no option, or if it names their lost files.
    """
    paths = option.values() if isinstance(option, Mapping) else [option] if option else []
    gone = {Path(path).name for path in paths if not Path(path).expanduser().exists()}
    # Only names are compared, since a config holds absolute paths and a run may have moved.
    sites = (stored.for_all, *stored.by_client.values())
    if not option or (gone and gone <= {part for site in sites for part in Path(site.path).parts}):
        return stored
    if not isinstance(option, Mapping):
        folder = Path(option).expanduser()
        if not folder.is_dir():
            return Mappings(_read_site_mapping(option), is_settled=False)
        files = sorted(path for path in folder.rglob("[!.]*") if path.suffix in (".yaml", ".yml"))
        require(files, f"The folder {option} holds no mapping. Name each as CLIENT.yaml.")
        option = {path.relative_to(folder).with_suffix("").as_posix(): path for path in files}
    by_client = {str(client): _read_site_mapping(path) for client, path in option.items()}
    return Mappings(by_client=by_client, is_settled=False)


def _read_site_mapping(path: str | Path) -> SiteMapping:
    document = read_document(path).entries(["columns"])
    columns: dict[str, ColumnMapping] = {}
    for key, entry in (document["columns"].entries() if document else {}).items():
        name = normalize_name(key)
        entry.require(name not in columns, f"The column '{name}' is given twice.")
        columns[name] = _read_column(entry)
    return SiteMapping(columns, str(path))


def _read_column(entry: Entry) -> ColumnMapping:
    given = entry.entries(KEYS)
    values = given["values"].entries() if "values" in given else {}
    column = ColumnMapping(
        source=normalize_name(given["from"].text()) if "from" in given else None,
        gaps=given["gaps"].texts() if "gaps" in given else [],
        values={cell: replacement.text() for cell, replacement in values.items()},
        scale=given["scale"].number() if "scale" in given else 1.0,
        shift=given["shift"].number() if "shift" in given else 0.0,
        format=given["format"].choice(DATE_FORMATS) if "format" in given else None,
        absent="absent" in given and given["absent"].flag(),
        accept="accept" in given and given["accept"].flag(),
        where=f"{entry.file}, line {entry.line}",
    )
    entry.require(column.scale, "A scale of 0 leaves nothing. For that, write `absent: true`.")
    entry.require(
        not column.absent or given.keys() <= {"absent", "accept"},
        f"{entry.key} is absent, so it takes no other key.",
    )
    entry.require(
        not (column.format and column.is_linear), "A date takes a format, but no scale or shift."
    )
    return column


def format_column(name: str, column: ColumnMapping) -> str:
    """Return the line of a mapping file that says this, without its indentation."""
    pairs = (f"{quote(cell)}: {quote(new)}" for cell, new in column.values.items())
    parts = {
        "from": column.source and quote(column.source),
        "gaps": column.gaps and f"[{', '.join(map(quote, column.gaps))}]",
        "values": column.values and f"{{{', '.join(pairs)}}}",
        "scale": column.scale != 1 and f"{column.scale:.6g}",
        "shift": column.shift and f"{column.shift:.6g}",
        "format": column.format,
        "absent": column.absent and "true",
        "accept": column.accept and "true",
    }
    keys = ", ".join(f"{key}: {text}" for key, text in parts.items() if text)
    return f"{quote(name)}: {{{keys}}}"


def quote(word: str) -> str:
    """Return a name or a cell as YAML reads it back."""
    return word if PLAIN_WORD.fullmatch(word) else in_double_quotes(word)
