"""Reading what the real W&B client wrote offline."""

import json
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


def records(folder):
    """The records of the folder's one offline run. The file is a LevelDB log."""
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    content, at, pending = path.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(content):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        at += CHUNK_HEADER + size
        pending += content[at - size : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def history(folder):
    rows = [record.history.item for record in records(folder) if record.HasField("history")]
    return [
        {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in row} for row in rows
    ]


def keys(folder):
    """The names of all that the run logged, to its history or to its summary."""
    items = [i for each in records(folder) for i in (*each.history.item, *each.summary.update)]
    return {item.key or item.nested_key[0] for item in items}
