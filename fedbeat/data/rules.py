"""The part of a schema that says how files are read, and which rows are held out."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from fedbeat.data.inputs.images import Resampling
from fedbeat.data.options import FederatedData, PrivateData
from fedbeat.data.readers.layout import ColumnRoles, Layout, TableFormat
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.study.mapping_file import read_mappings
from fedbeat.data.study.schema_file import read_schema
from fedbeat.targets.target import TargetKind


@dataclass(frozen=True)
class Holdout:
    """The rule that keeps some of each client's rows out of training.

    Args:
        share: The share of the rows that is held out for validation.
        test_share: The share that the client tests on.
        draw: With `key`, a hash of a row's group, id or content decides its side, so the row keeps
            that side when others are added. With `chance`, exact shares are drawn from the seed.
        find_groups: Whether a column that identifies a person groups rows without being named.
    """

    share: float = 0.0
    test_share: float = 0.0
    draw: Literal["key", "chance"] = "key"
    find_groups: bool = True


@dataclass(frozen=True)
class ReadingRules:
    """How one party reads its files. Unlike the rest of a schema, this may differ between sites.

    Args:
        has_fixed_image_shape: Whether image files are decoded in colour and at exactly
            `image_size`, even if all of them are grey or smaller.
        study: The content of `--data.schema`, if one was declared.
        mappings: The content of the files that `--data.mapping` names.
        spellings: The columns' names as the training file writes them, where they differ.
    """

    roles: ColumnRoles = field(default_factory=ColumnRoles)
    table_format: TableFormat = field(default_factory=TableFormat)
    resampling: Resampling = field(default_factory=Resampling)
    holdout: Holdout = field(default_factory=Holdout)
    has_fixed_image_shape: bool = False
    study: Mapping[str, Any] | None = None
    mappings: Mappings = field(default_factory=Mappings)
    spellings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_plain(cls, content: Mapping[str, Any]) -> "ReadingRules":
        return cls(
            ColumnRoles(**content["roles"]),
            TableFormat(**content["table_format"]),
            Resampling(**content["resampling"]),
            Holdout(**content["holdout"]),
            content["has_fixed_image_shape"],
            study=content.get("study"),
            mappings=Mappings.from_plain(content.get("mappings")),
            spellings=content.get("spellings", {}),
        )

    @classmethod
    def of(cls, data: FederatedData, stored: "ReadingRules | None" = None) -> "ReadingRules":
        """Return the rules that the options give. What they leave open is as in a stored run."""
        stored = stored or cls()
        find_groups = stored.holdout.find_groups if data.find_groups is None else data.find_groups
        roles = _options_for(ColumnRoles, data)
        roles["target"] = data.target or stored.roles.target
        return cls(
            replace(stored.roles, **roles),
            replace(stored.table_format, **_options_for(TableFormat, data)),
            stored.resampling,
            Holdout(data.holdout, data.client_test_share, stored.holdout.draw, find_groups),
            has_fixed_image_shape=isinstance(data, PrivateData) and bool(data.image_size),
            study=data.study.as_written() or None,
            mappings=read_mappings(data.mapping, stored.mappings),
        )

    def at_site(self, site: str | None) -> "ReadingRules":
        """Return the rules of a real site, all of whose rows are its own. None is a simulation."""
        return replace(self, mappings=self.mappings.only_of(site)) if site else self

    def with_giveaways(self, names: Sequence[str]) -> "ReadingRules":
        """Return rules that keep these columns out, even once they no longer match the labels."""
        giveaways = sorted({*self.roles.giveaways, *names})
        return replace(self, roles=replace(self.roles, giveaways=giveaways)) if names else self

    def with_target(self, target: TargetKind) -> "ReadingRules":
        """Return rules that read this kind of outcome, whatever the labels look like."""
        return replace(self, roles=replace(self.roles, target=target))

    def layout_for(self, data: FederatedData) -> Layout:
        """Return what the readers need for the data that these options name."""
        layout = replace(data, find_groups=self.holdout.find_groups).layout
        stored = vars(self.roles) | vars(self.table_format)
        without_option = {name: value for name, value in stored.items() if not hasattr(data, name)}
        target = data.target or self.roles.target
        if isinstance(data, PrivateData):  # No cell may decide how the others are read.
            target = target or "classes"
            without_option |= {"rescales_percentages": False, "reads_cells_alone": True}
        return replace(layout, mappings=self.mappings, target=target, **without_option)

    def layout_for_new_inputs(self) -> Layout:
        """Return what the readers need for rows to predict on."""
        options = asdict(self.roles) | asdict(self.table_format)
        layout = Layout.of(options, declared=read_schema(self.study).columns, is_new_input=True)
        return replace(
            layout, percent_formats=self.table_format.percent_formats, mappings=self.mappings
        )


def _options_for(part: type, data: FederatedData) -> dict[str, Any]:
    """Return the options that have the same names as fields of this dataclass."""
    names = (part_field.name for part_field in fields(part))
    return {name: getattr(data, name) for name in names if hasattr(data, name)}
