"""Each release's archive of stored files, and what it must hold."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent.absolute()
EXPECTED = Path("expected.json")
LEDGER = Path("ledger.sqlite")
# A ledger holds absolute paths. In an archive, this stands for the folder that it is unpacked in.
ROOT_MARK = "<archive>"
PATH_COLUMNS = {"runs": "source", "marks": "path", "partners": "folders"}

FIRST_RUNS = ("table", "text", "image", "fedmd", "stopped", "north")
# The runs that each release's archive must hold. Never take one away.
RUNS_BY_RELEASE = {
    "0.1.0": FIRST_RUNS,
    "0.2.0": (
        *FIRST_RUNS,
        *("terms", "trees", "steps", "secure", "epsilon", "adapted"),
        *("excel", "excel-formats", "json", "jpeg", "parts", "shards", "many-classes"),
        *("stopped-blend", "stopped-late"),
        *("visits", "stopped-visits", "stopped-notes", "visits-north"),
        *("anonymous", "sheet-by-id", "page-by-id", "sheet-by-row", "page-by-row", "page-by-file"),
        *("spent-north", "spent-south", "spending-east"),
    ),
    "0.3.0": (
        *FIRST_RUNS,
        *("secure", "epsilon", "adapted", "spent-north"),
        *("number", "stopped-number", "survival", "labels", "glm", "study", "checked"),
    ),
}


def stored_runs(names):
    """Return (release, name) for each of these runs that a release must hold."""
    return [
        (release, name)
        for release, held in RUNS_BY_RELEASE.items()
        for name in held
        if name in names
    ]


def archive_of(release):
    return HERE / f"{release}.tar.xz"


def unpack(release):
    """Unpack a release's files here, and return what that release made of them."""
    with tarfile.open(archive_of(release)) as archive:
        archive.extractall(filter="data")
    _replace_in_ledger(ROOT_MARK, str(Path.cwd()))
    expected = json.loads(EXPECTED.read_text())
    for results in expected["runs"].values():
        results["release"] = release
    return expected


def pack(release, expected):
    """Archive the working directory, with nothing that names this machine or its user."""
    EXPECTED.write_text(json.dumps(expected))
    root = str(Path.cwd())
    _replace_in_ledger(root, ROOT_MARK)
    for path in filter(Path.is_file, Path().rglob("*")):
        if path.suffix in (".yaml", ".json", ".txt"):
            path.write_bytes(path.read_bytes().replace(f"{root}/".encode(), b""))
        assert root.encode() not in path.read_bytes(), path

    def anonymise(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive_of(release), "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymise)


def _replace_in_ledger(old, new):
    if LEDGER.exists():
        with closing(sqlite3.connect(LEDGER, isolation_level=None)) as ledger:
            tables = {name for (name,) in ledger.execute("SELECT name FROM sqlite_master")}
            for table in tables & PATH_COLUMNS.keys():
                column = PATH_COLUMNS[table]
                ledger.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, new])
            ledger.execute("VACUUM")
