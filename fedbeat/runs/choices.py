"""Which model `adapt` has kept for each client of a run, and whose choice is still to be made."""

import json
import shutil
from pathlib import Path
from typing import Any

from fedbeat.files import write_json
from fedbeat.runs.run import FORMAT_VERSION, Run, client_folder, read_stamped

# The model that is kept for a client who was adapted in an earlier run, and not yet in this one.
PENDING = "pending"


def adapted_folder(run: Run, client: str) -> Path:
    """Return the folder of `choice.json` and, under `alone`, of the client's run by itself."""
    return client_folder(run.path / "adapted", client)


def choice_of(run: Run, client: str) -> dict[str, Any] | None:
    """Read a client's `choice.json`. Return None if the client was never adapted."""
    path = adapted_folder(run, client) / "choice.json"
    return read_stamped(path, json.loads) if path.exists() else None


def kept_model(run: Run, client: str) -> str:
    """Return `joint`, `alone`, `adapted` or `pending`."""
    choice = choice_of(run, client)
    return choice["kept"] if choice else "joint"


def choices_of(run: Run) -> dict[str, dict[str, Any]]:
    """Read the choice of every client that has one."""
    clients = run.data["clients"] if (run.path / "adapted").exists() else []
    return {client: choice for client in clients if (choice := choice_of(run, client))}


def write_choice(run: Run, client: str, choice: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **choice}
    write_json(adapted_folder(run, client) / "choice.json", content)


def reset_choices(run: Run) -> None:
    """Mark every adapted client to be adapted again, since the joint model is about to change."""
    for client, choice in choices_of(run).items():
        write_choice(run, client, {"kept": PENDING, "method": choice.get("method")})
        shutil.rmtree(adapted_folder(run, client) / "alone", ignore_errors=True)


def inherit_choices(run: Run, earlier: Run) -> None:
    """Mark the clients that an earlier run adapted, so that none silently gets the joint model."""
    clients = run.data["clients"]
    for client, choice in choices_of(earlier).items():
        if client in clients and choice_of(run, client) is None:
            write_choice(run, client, {"kept": PENDING, "method": choice.get("method")})
