"""A table as a source: its inputs and labels, and what was left out."""

from dataclasses import replace

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.outcomes.inference import settle_target
from fedbeat.data.readers.outcomes.reading import Outcomes, read_outcomes
from fedbeat.data.readers.tables.giveaways import match_label, match_outcomes
from fedbeat.data.readers.tables.groups import group_by_agreement, group_by_name
from fedbeat.data.readers.tables.inputs import Inputs, read_inputs
from fedbeat.data.readers.tables.label_column import add_labels, number_labels
from fedbeat.data.readers.tables.nesting import flatten_columns
from fedbeat.data.readers.tables.roles import SET_ASIDE, Roles, find_columns
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, encode
from fedbeat.listing import format_list
from fedbeat.notices import Minor, Serious


def table_to_source(name: str, table: Table, layout: Layout, has_images: bool = False) -> Source:
    """Give each column its role. A table that `has_images` around it may name them by their ids."""
    layout, target_notices = settle_target(name, table, layout)
    by_role = find_columns(table, layout)
    for sheet in table.sheets:
        single_roles = (*layout.outcome_roles, "text", "image")
        sheet.require_unrepeated(by_role.get(role, "") for role in single_roles)
    table = Table([flatten_columns(sheet, except_for=by_role.values()) for sheet in table.sheets])
    if layout.is_private:
        table.require_columns(layout.ignore or (), "--data.ignore names")
        table.require_columns(layout.vote_columns, "--data.item_column or annotator_column names")
    is_labelled = by_role.keys() >= {*layout.outcome_roles} and not layout.is_new_input
    outcomes = None
    if is_labelled and layout.target != "classes":
        outcomes = read_outcomes(table, by_role, layout)
    roles, inputs = _assign_roles(table, layout, by_role, has_images)
    if inputs.records and is_labelled and layout.is_private and not layout.expected:
        roles, inputs = _leave_out_twins(roles, inputs, outcomes, has_images)
    notices = [notice for sheet in table.sheets for notice in sheet.notices]
    notices += [*target_notices, *inputs.notices]
    if layout.is_private:
        for column, reason in (roles.excluded_by_name | inputs.unused | roles.giveaways).items():
            if column not in (inputs.column, roles.group):
                notices.append(_exclusion_notice(column, reason))
    source = Source(
        name,
        inputs.x,
        labels=None,
        classes=(),
        fields=roles.read_fields(with_unassigned=inputs.column is not None),
        keys={title: table.strings(column) for title, column in inputs.keys.items()},
        notices=tuple(notices),
        locate=table.where,
        paths=tuple(sheet.path for sheet in table.sheets),
        roles=_describe_columns(roles, inputs),
        beside_text=inputs.records if inputs.column else None,
        id_column=by_role.get("id"),
        found_group=roles.group,
        giveaways=tuple(roles.giveaways),
        spellings=table.sheets[0].spellings,
    )
    if outcomes:
        return outcomes.add_to(source, layout)
    return add_labels(source, table, by_role["label"], layout) if is_labelled else source


def _assign_roles(
    table: Table, layout: Layout, by_role: dict[str, str], has_images: bool
) -> tuple[Roles, Inputs]:
    """Read the inputs, without a column that identifies a person unless the user asks for it."""
    roles = Roles(table, layout, by_role)
    if layout.group_column or not (layout.find_groups and layout.is_private):
        return roles, read_inputs(roles, has_images)
    reserved = {column for role, column in by_role.items() if role != "id"}
    reserved.update(layout.vote_columns)
    reserved.update(table.expand_names([*(layout.features or ()), *(layout.categorical or ())]))
    candidates = [
        name for name in table.names if name not in reserved and not table.is_nested(name)
    ]
    roles = replace(roles, group=group_by_name(table, candidates, by_role.get("client")))
    inputs = read_inputs(roles, has_images)
    if roles.group or inputs.records is None:
        return roles, inputs
    features = [column.name for column in inputs.records.columns if column.name not in reserved]
    roles = replace(roles, group=group_by_agreement(inputs.records, features))
    return roles, read_inputs(roles, has_images) if roles.group else inputs


def _leave_out_twins(
    roles: Roles, inputs: Inputs, outcomes: Outcomes | None, has_images: bool
) -> tuple[Roles, Inputs]:
    """Read the inputs without copies of the label, and name any other feature that settles it."""
    table, records = roles.table, inputs.records
    label = roles.by_role[roles.layout.outcome_roles[-1]]
    if not records or not records.columns or (table.is_nested(label) and not outcomes):
        return roles, inputs
    group = normalize_name(roles.layout.group_column or roles.group or "")
    groups = encode(table.strings(group))[0] if group in table.names else None
    if outcomes:
        matches = match_outcomes(records, label, outcomes, groups)
    else:
        matches = match_label(records, label, number_labels(table, label), groups)
    if matches.twins and (inputs.column or len(matches.twins) < len(records.columns)):
        roles = replace(roles, twins=tuple(matches.twins))
        inputs = read_inputs(roles, has_images)
    kept = [name for name in (*matches.twins, *matches.predictors) if name not in roles.giveaways]
    if not kept:
        return roles, inputs
    notice = Serious(
        f"Kept, although it settles the label on its own: {format_list(kept, repr)}"
        ". If it is known only once the label is, list it in --data.ignore."
    )
    return roles, replace(inputs, notices=[*inputs.notices, notice])


def _exclusion_notice(column: str, reason: str) -> str:
    finding, _, advice = reason.partition(". ")
    notice = f"The column '{column}' {finding}, and is no feature."
    rank = Minor if finding == "looks like an id" else str
    return rank(f"{notice} {advice}." if advice else notice)


def _describe_columns(roles: Roles, inputs: Inputs) -> dict[str, str]:
    """Return, for each column that is no feature, the rest of a sentence about it."""
    features = {column.name for column in inputs.records.columns} if inputs.records else set()
    phrases = dict(roles.assigned)
    for name, reason in (inputs.unused | roles.giveaways).items():
        phrases[name] = reason.partition(".")[0] + SET_ASIDE
    if roles.group:
        phrases[roles.group] = "identifies a person, and groups rows"
    if inputs.column:
        phrases[inputs.column] = "is the input"
    return {
        name: phrases.get(name, "is not used") for name in roles.table.names if name not in features
    }
