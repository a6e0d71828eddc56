"""A command replaces only its own unchanged output. Any other file needs `--overwrite`."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedbeat.errors import UserError, require
from fedbeat.files import create_private_folder, write_text

USER_RECEIPTS = Path("~/.cache/fedbeat/receipts")
FOLDER_RECEIPTS = ".receipts"
# `Path.expanduser` raises RuntimeError for a user who has no home.
_RECEIPT_ERRORS = (OSError, RuntimeError, UserError)


@dataclass(frozen=True)
class Outputs:
    """The files that one command writes for the user.

    Each file gets a receipt: a small file that holds the command and a hash of the content, and
    is named by a hash of the path. A file without a matching receipt is not replaced. So if a
    receipt is lost or cannot be written, the worst result is that the user needs `--overwrite`.

    Args:
        command: The kind of command, such as `predict`.
        overwrite: Whether any file may be replaced.
        folder: A folder of fedbeat's own that holds the outputs. Their receipts then lie in it,
            and move with it. Otherwise they lie in the user's cache.
        option: The flag that names a file which lies in no such folder.
    """

    command: str
    overwrite: bool = False
    folder: Path | None = None
    option: str = "--output"

    def require_replaceable(self, *paths: Path) -> None:
        """Raise `UserError` if any of the files must be kept. Call this before the work starts."""
        option = self.option if self.folder is None else "--run_dir"
        for path in filter(os.path.exists, paths):
            require(path.is_file(), f"{path} exists, and is not a file. Give another {option}.")
            require(
                self.overwrite or self._has_receipt(path),
                f"{path} exists, and is not known as the unchanged output of `{self.command}`. "
                f"Move it, give another {option}, or replace it with --overwrite.",
            )

    @contextmanager
    def replacing(self, *paths: Path) -> Iterator[None]:
        """Guard a block that writes all these files, and then write their receipts.

        The files are checked again, since the user may have saved one during the work.
        """
        self.require_replaceable(*paths)
        yield
        for path in paths:
            with suppress(*_RECEIPT_ERRORS):
                receipt = self._receipt_path(path)
                if self.folder is None:
                    create_private_folder(receipt.parent)
                write_text(receipt, self._receipt_text(path))

    def _has_receipt(self, path: Path) -> bool:
        try:
            return self._receipt_path(path).read_bytes() == self._receipt_text(path).encode()
        except _RECEIPT_ERRORS:
            return False

    def _receipt_path(self, path: Path) -> Path:
        if self.folder is None:
            receipts, name = USER_RECEIPTS.expanduser(), path.resolve()
        else:
            receipts, name = self.folder / FOLDER_RECEIPTS, path.relative_to(self.folder)
        return receipts / hashlib.sha256(os.fsencode(name.as_posix())).hexdigest()[:32]

    def _receipt_text(self, path: Path) -> str:
        with path.open("rb") as file:
            return f"{self.command} {hashlib.file_digest(file, 'sha256').hexdigest()}\n"
