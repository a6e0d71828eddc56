"""What a folder holds: images or tables, for which clients, and in which parts."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import get_args

from fedbeat.data.inputs.images import SUFFIXES, Pictures
from fedbeat.data.readers.files import (
    DATA_FILE,
    FORMATS,
    LOOSE_FILE,
    noting_strays,
    read_files,
    without_format,
)
from fedbeat.data.readers.folders import files_under, is_hidden, read_images
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.parts import Part, part_of, without_part
from fedbeat.data.readers.shards import (
    is_bookkeeping,
    is_empty,
    partition_cells,
    table_of_shard,
)
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.source import Source
from fedbeat.errors import require

# A table of this name, or of a part's name, labels the images beside it.
LABEL_TABLE = re.compile(r"(metadata|labels?|annotations?)\..*", re.IGNORECASE)


@dataclass(frozen=True)
class Contents:
    folder: Path
    layout: Layout

    def read(self, part: Part) -> Source:
        """Files in no part are for training, unless some are named as being for that."""
        files = self.files_of(part)
        require(
            files,
            f"The folder {self.folder} holds no images, and no {FORMATS}"
            + f" outside its other parts, to {part} on" * bool(self._parts)
            + ".",
        )
        if not self._tables:
            paths = [self._within_part(each) for each in files]
            source = read_images(self.folder, files, not self.layout.is_new_input, paths)
        else:
            owners = [self._owner(each) for each in files]
            has_images = bool(self._images)
            partitions = {each: self._partition_cells(each) for each in files}
            source = read_files(
                str(self.folder), files, self.layout, owners, has_images, partitions
            )
        if part != "train":
            return source
        strays = self._strays(source)
        folders = {each: each.relative_to(self.folder).parts[:-1] for each in strays}
        if unlabelled := {
            e for e in strays & set(self._images) if "test" in map(part_of, folders[e])
        }:
            notice = f"The {len(unlabelled):,} test images have no labels, so they are not scored."
            source = replace(source, notices=(*source.notices, notice))
        return noting_strays(source, strays - unlabelled)

    def files_of(self, part: Part) -> list[Path]:
        return self._by_part[part] or (self._by_part[None] if part == "train" else [])

    @cached_property
    def _by_part(self) -> dict[Part | None, list[Path]]:
        files = defaultdict(list)
        for file in self._tables or self._images:
            index = self._part_position(names := file.relative_to(self.folder).parts)
            files[None if index is None else part_of(names[index])].append(file)
        return files

    @cached_property
    def _files(self) -> list[Path]:
        """All files but the bookkeeping and the empty shards of programs such as Spark."""
        require(
            not any("_delta_log" in path.parts for path in self._paths),
            f"{self.folder} holds a Delta table, whose files include deleted rows. Write it out "
            "as plain Parquet first.",
        )
        files = (self.folder / path for path in self._paths if not is_bookkeeping(path))
        return [
            file
            for file in files
            if self._table_of(file) is None or not is_empty(file, self.layout.header)
        ]

    @cached_property
    def _paths(self) -> list[Path]:
        return [file.relative_to(self.folder) for file in files_under(self.folder)]

    @cached_property
    def _written_folders(self) -> set[Path]:
        return {path.parent for path in self._paths if is_bookkeeping(path)}

    def _partition_cells(self, file: Path) -> dict[str, str]:
        return partition_cells(file.relative_to(self.folder))

    def _table_of(self, file: Path) -> str | None:
        """Return the name of the table that a file is a shard of, or None if it is no shard."""
        is_table = DATA_FILE.fullmatch(file.name) or LOOSE_FILE.fullmatch(file.name)
        if not is_table:
            return None
        return table_of_shard(file.relative_to(self.folder), self._written_folders)

    @cached_property
    def _visible(self) -> list[Path]:
        return [each for each in self._files if not is_hidden(each.relative_to(self.folder))]

    @cached_property
    def _images(self) -> list[Path]:
        return [each for each in self._visible if each.suffix.lower() in SUFFIXES]

    @cached_property
    def _tables(self) -> list[Path]:
        """The data files or, among images, the tables that label them."""
        tables = [each for each in self._visible if DATA_FILE.fullmatch(each.name)]
        if not self._images:
            return tables or [each for each in self._visible if LOOSE_FILE.fullmatch(each.name)]
        if self.layout.is_new_input:
            return []
        named = [each for each in tables if LABEL_TABLE.fullmatch(each.name) or part_of(each.name)]
        folders = {each.parent.name for each in self._images if not part_of(each.parent.name)}
        if labelled := list(filter(self._has_labels, named)):
            return labelled
        # Without folders for classes, any table may have the labels, or lack a column `label`.
        return [] if len(folders) > 1 else list(filter(self._has_labels, tables)) or named

    @cached_property
    def _parts(self) -> set[str]:
        """The names that stand for parts. Among classes, `train` is the vehicle."""
        if self.layout.is_new_input:
            return set()
        paths = [each.relative_to(self.folder) for each in self._tables or self._images]
        levels = {each.parts if self._tables else each.parts[:-1] for each in paths}
        names = {name for level in levels for name in level if part_of(name)}
        if self._tables:
            return names
        classes = {level[-1] for level in levels if level}
        is_listed = classes <= set(map(str, self.layout.classes or ()))
        require(
            is_listed or not classes <= names,
            f"The images in {self.folder} have no labels. Put them in a folder for each class, "
            "or add a labels.csv that names them. If these folders are the classes, say so "
            f"with --data.classes '[{', '.join(sorted(classes))}]'.",
        )
        above = {level[: at + 1] for level in levels for at in range(len(level) - 1)}
        parts = {each for each in above if each[-1] in names}
        # Beside a part with classes, a folder of loose images is a part without labels.
        homes = {each[:-1] for each in parts}
        parts |= {level for level in levels if level and level[:-1] in homes}
        return names & {each[-1] for each in parts}

    @cached_property
    def _has_owners(self) -> bool:
        """Whether the parts are of several clients, as north/train and south/train are."""
        paths = (each.relative_to(self.folder).parts for each in self._tables or self._images)
        places = ((names, self._part_position(names)) for names in paths)
        owners = {
            Path(*names[:at], without_part(names[at])) for names, at in places if at is not None
        }
        return len(owners - {Path()}) > 1

    def _has_labels(self, table: Path) -> bool:
        columns = () if table.suffix == ".npz" else read_sheet(table, self.layout).columns
        return any(name in columns for name in self.layout.names("label"))

    def _part_position(self, names: tuple[str, ...]) -> int | None:
        return next((at for at, name in enumerate(names) if name in self._parts), None)

    def _within_part(self, file: Path) -> Path:
        """The path without the name of its part."""
        names = file.relative_to(self.folder).parts
        if (at := self._part_position(names)) is None:
            return Path(*names)
        owner = (*names[:at], without_part(names[at])) if self._has_owners else ()
        return Path(*owner, *names[at + 1 :])

    def _owner(self, file: Path) -> str:
        """Return the client that a table belongs to, if no column says so."""
        path = self._within_part(file)
        if self._partition_cells(file):
            path = Path(*(name for name in path.parts if name == file.name or "=" not in name))
        if path.name == file.name and (table := self._table_of(file)) is not None:
            return re.sub(r"\.(parquet|csv|jsonl?)$", "", (path.parent / table).as_posix())
        if LABEL_TABLE.fullmatch(path.name):
            return path.parent.as_posix()
        return without_format(path) if path.name == file.name else path.as_posix()

    def _strays(self, source: Source) -> set[Path]:
        """What is left once the files of all parts are accounted for."""
        strays = set(self._files).difference(*map(self.files_of, get_args(Part)))
        if self._tables and isinstance(source.x, Pictures):
            others = {
                each.parent for each in (*self.files_of("validation"), *self.files_of("test"))
            }
            strays -= {each for each in self._images if others & set(each.parents)}
            strays -= set(source.x.items)
        return strays
