"""A folder of images or tables: which of its files belong to which part and client."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import get_args

from fedbeat.data.inputs.images import SUFFIXES, ImageFiles
from fedbeat.data.readers.files import DATA_FILE, FORMATS, LOOSE_FILE, is_data_file, read_files
from fedbeat.data.readers.image_folders import is_hidden, list_files, read_images
from fedbeat.data.readers.layout import SURVIVAL_ROLES, Layout
from fedbeat.data.readers.parts import Part, part_of, strip_part
from fedbeat.data.readers.shards import (
    is_bookkeeping,
    is_empty,
    partition_cells,
    table_of_shard,
)
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.statistical import CATALOG_SUFFIX
from fedbeat.data.source import Source
from fedbeat.errors import require
from fedbeat.listing import format_list

# A table of this name, or of a part's name, labels the images beside it.
LABEL_TABLE = re.compile(r"(metadata|labels?|annotations?)\..*", re.IGNORECASE)


@dataclass(frozen=True)
class DataFolder:
    """A folder's files, sorted into parts. All paths but `root` are relative to `root`."""

    root: Path
    layout: Layout

    def read(self, part: Part) -> Source:
        paths = self.files_of(part)
        scope = f" outside its other parts, to {part} on" if self._part_names else ""
        require(paths, f"The folder {self.root} holds no images, and no {FORMATS}{scope}.")
        files = [self.root / path for path in paths]
        if self._tables:
            clients = [self._client_of(path) for path in paths]
            partitions = {self.root / path: partition_cells(path) for path in paths}
            has_images = bool(self._images)
            source = read_files(str(self.root), files, self.layout, clients, has_images, partitions)
        else:
            label_paths = [self._remove_part(path) for path in paths]
            source = read_images(self.root, files, not self.layout.is_new_input, label_paths)
        return self._note_unused_files(source) if part == "train" else source

    def files_of(self, part: Part) -> list[Path]:
        """Return a part's files. If no file is named for training, the files in no part are."""
        return self._files_by_part[part] or (self._files_by_part[None] if part == "train" else [])

    @cached_property
    def _files_by_part(self) -> dict[Part | None, list[Path]]:
        files = defaultdict(list)
        for path in self._tables or self._images:
            depth = self._part_depth(path)
            files[None if depth is None else part_of(path.parts[depth])].append(path)
        return files

    @cached_property
    def _all_files(self) -> list[Path]:
        return [file.relative_to(self.root) for file in list_files(self.root)]

    @cached_property
    def _files(self) -> list[Path]:
        """All files but the bookkeeping and the empty shards of programs such as Spark."""
        require(
            not any("_delta_log" in path.parts for path in self._all_files),
            f"{self.root} holds a Delta table, whose files include deleted rows. Write it out "
            "as plain Parquet first.",
        )
        return [
            path
            for path in self._all_files
            if not (is_bookkeeping(path) or path.suffix == CATALOG_SUFFIX)
            and (self._table_of(path) is None or not is_empty(self.root / path, self.layout.header))
        ]

    @cached_property
    def _bookkeeping_folders(self) -> set[Path]:
        return {path.parent for path in self._all_files if is_bookkeeping(path)}

    def _table_of(self, path: Path) -> str | None:
        """Return the name of the table that a file is a shard of, or None if it is no shard."""
        return table_of_shard(path, self._bookkeeping_folders) if is_data_file(path) else None

    @cached_property
    def _visible_files(self) -> list[Path]:
        return [path for path in self._files if not is_hidden(path)]

    @cached_property
    def _images(self) -> list[Path]:
        return [path for path in self._visible_files if path.suffix.lower() in SUFFIXES]

    @cached_property
    def _tables(self) -> list[Path]:
        """The data files or, among images, the tables that label the images."""
        tables = [path for path in self._visible_files if DATA_FILE.fullmatch(path.name)]
        if not self._images:
            return tables or [
                path for path in self._visible_files if LOOSE_FILE.fullmatch(path.name)
            ]
        if self.layout.is_new_input:
            return []
        likely = [path for path in tables if LABEL_TABLE.fullmatch(path.name) or part_of(path.name)]
        if label_tables := list(filter(self._has_labels, likely)):
            return label_tables
        folders = {path.parent.name or self.root.name for path in self._images}
        has_class_folders = sum(not part_of(name) for name in folders) > 1
        # Without folders for classes, any table may have the labels, or lack a column `label`.
        return [] if has_class_folders else list(filter(self._has_labels, tables)) or likely

    @cached_property
    def _part_names(self) -> set[str]:
        """The names of files and folders that are parts. Among classes, `train` is the vehicle."""
        if self.layout.is_new_input:
            return set()
        if self._tables:
            return {name for path in self._tables for name in path.parts if part_of(name)}
        image_folders = {path.parts[:-1] for path in self._images} - {()}
        candidates = {name for folder in image_folders for name in folder if part_of(name)}
        classes = {folder[-1] for folder in image_folders}
        are_classes_listed = classes <= set(map(str, self.layout.classes or ()))
        require(
            are_classes_listed or not classes <= candidates,
            f"The images in {self.root} have no labels. Put them in a folder for each class, "
            "or add a labels.csv that names them. If these folders are the classes, say so "
            f"with --data.classes '[{', '.join(sorted(classes))}]'.",
        )
        ancestors = {folder[:end] for folder in image_folders for end in range(1, len(folder))}
        part_folders = {folder for folder in ancestors if folder[-1] in candidates}
        # Beside a part with classes, a folder of loose images is a part without labels.
        parents = {folder[:-1] for folder in part_folders}
        part_folders |= {folder for folder in image_folders if folder[:-1] in parents}
        return candidates & {folder[-1] for folder in part_folders}

    @cached_property
    def _has_parts_per_client(self) -> bool:
        """Whether the parts are of several clients, as north/train and south/train are."""
        clients = {
            Path(*path.parts[:depth], strip_part(path.parts[depth]))
            for path in self._tables or self._images
            if (depth := self._part_depth(path)) is not None
        }
        return len(clients - {Path()}) > 1

    def _has_labels(self, table: Path) -> bool:
        if table.suffix == ".npz":
            return False
        columns = read_sheet(self.root / table, self.layout).columns
        names = self.layout.outcome_names
        if not self.layout.target and columns.keys() >= {*SURVIVAL_ROLES}:
            return True
        return any(name in columns for name in (*names, *self.layout.mappings.source_names(names)))

    def _part_depth(self, path: Path) -> int | None:
        """Return the index of the first component of a path that names a part, if any does."""
        depths = (depth for depth, name in enumerate(path.parts) if name in self._part_names)
        return next(depths, None)

    def _remove_part(self, path: Path) -> Path:
        """Return a path without its part: `north/train/a.png` becomes `north/a.png`."""
        names, depth = path.parts, self._part_depth(path)
        if depth is None:
            return path
        client = (*names[:depth], strip_part(names[depth])) if self._has_parts_per_client else ()
        return Path(*client, *names[depth + 1 :])

    def _client_of(self, file: Path) -> str:
        """Return the client that a table's path names. A column of clients overrides it."""
        path = self._remove_part(file)
        if partition_cells(file):
            path = Path(*(name for name in path.parts if name == file.name or "=" not in name))
        keeps_file_name = path.name == file.name
        if keeps_file_name and (table := self._table_of(file)) is not None:
            return re.sub(r"\.(parquet|csv|jsonl?)$", "", (path.parent / table).as_posix())
        if LABEL_TABLE.fullmatch(path.name):
            return path.parent.as_posix()
        return re.sub(r"\.\w+(\.gz)?$", "", path.as_posix()) if keeps_file_name else path.as_posix()

    def _note_unused_files(self, source: Source) -> Source:
        """Add notices about the files that belong to no part and that no table names."""
        unused = set(self._files).difference(*map(self.files_of, get_args(Part)))
        if self._tables and isinstance(source.x, ImageFiles):
            other_tables = (*self.files_of("validation"), *self.files_of("test"))
            other_folders = {table.parent for table in other_tables}
            unused -= {path for path in self._images if other_folders & set(path.parents)}
            training_images = set(source.x.items)
            unused = {path for path in unused if self.root / path not in training_images}
        unused_images = unused.intersection(self._images)
        test_images = {path for path in unused_images if "test" in map(part_of, path.parts[:-1])}
        notices = list(source.notices)
        if strays := sorted(unused - test_images):
            names = format_list(strays, lambda path: str(self.root / path))
            notices.insert(0, f"Skipped, not part of the data: {names}.")
        if test_images:
            notices.append(
                f"The {len(test_images):,} test images have no labels, so they are not scored."
            )
        return replace(source, notices=tuple(notices))
