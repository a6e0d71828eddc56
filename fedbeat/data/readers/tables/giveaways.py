"""Columns that give the label away, and that new rows will not have."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.readers.outcomes.reading import Outcomes
from fedbeat.data.readers.tables.non_features import HOW_TO_USE
from fedbeat.targets.labels import SEPARATOR

TWIN_REASON = f"gives the label away, as a copy or a recoding of it. {HOW_TO_USE}"
OTHER_LABEL_REASON = f"is taken for another outcome than the time and the event. {HOW_TO_USE}"
EARLIER_REASON = f"gave the label away when the run began. {HOW_TO_USE}"
# For each tool: names that only its log has, and plainer names that are its log beside those.
LABELLING_LOGS = {
    "Label Studio": (
        r"annotation_id|(total|cancelled)_annotations",
        r"lead_time|(draft_)?created_at|updated_(at|by)|agreement|reviewer|ground_truth|inner_id"
        r"|completed_by(\..*)?|was_cancelled"
        r"|total_predictions|project|task|(unresolved_)?comment_count|last_(action|created_by)",
    ),
    "Prodigy": (
        r"_(input_hash|task_hash|session_id|annotator_id|view_id)",
        r"_timestamp|answer|score|priority|flagged|meta\.(score|pattern)|config\..*",
    ),
    "Doccano": (r"annotation_approver|annotations?\.(user|label)", r"user|comments|\w+ated_at"),
    "Mechanical Turk": (
        r"hit(type)?id|worktimeinseconds|assignmentstatus",
        r"title|description|keywords|reward|maxassignments|requester(annotation|feedback)|workerid"
        r"|assignmentid|\w+inseconds|expiration|numberofsimilarhits|\w+approvalrate|approve|reject"
        r"|(creation|accept|submit|(auto)?approval|rejection)time",
    ),
    "Argilla": (
        r".*\.responses\.(users|status)|.*[.-]suggestion[.-](score|agent|metadata.*)|_server_id"
        r"|(annotation|prediction)_agent",
        r".*[.-](responses|suggestion)([.-].*)?"
        r"|status|(inserted|updated)_at|event_timestamp|external_id|prediction|multi_label|metrics.*",
    ),
    "Appen": (
        r"_(unit_id|unit_state|golden|trusted_judgments|last_judgment_at|worker_id)",
        r"_\w+|.*(:confidence|_gold)",
    ),
    "Toloka": (r"assignment:(assignment|task|worker)_id", r"(assignment|golden|hint|task):.*"),
    "SageMaker": (
        r".*-metadata\.(class-name|confidence|human-annotated|creation-date|job-name)",
        "",
    ),
    "Zooniverse": (
        r"workflow_version",
        r"classification_id|user_(name|id|ip)|workflow_(id|name)|created_at|gold_standard|expert",
    ),
    "a labelling tool": (
        r"(annotator|labell?er)([\W_]?(id|name|email))?"
        r"|(annotated|annotation|labell?ed|labell?ing)[\W_]?(at|by|on|date|time|duration)",
        r"lead_time|(created|updated)_at|time_spent",
    ),
}
# How far chance must be from explaining a match, as odds against it.
MIN_ODDS = 1e5
# The share of each class in which a column must follow the label, to be named or to be a copy.
MIN_NOTED_SHARE, MIN_COPIED_SHARE = 0.95, 0.7
SAMPLE_ROWS = 2000
MAX_TAGS_MATCHED, MAX_FLAGS_MATCHED = 30, 100
# With fewer different values, a feature may follow a number's order by chance.
MIN_VALUES_MATCHED = 12
# Beside the label's name, these words make the name of a copy. `off_label` and `grade1` are none.
COPY_WORD = (
    "(label|class|text|name|id|idx|index|code|str|int|num|encoded|copy|old|orig|original|previous"
    "|raw|noisy|clean|true|gold)"
)


def find_log_columns(names: Sequence[str]) -> dict[str, str]:
    """Return the columns that a labelling tool has written about its work, with the reason."""
    logged: dict[str, str] = {}
    tools = []
    for tool, (telling, plain) in LABELLING_LOGS.items():
        if any(map(re.compile(telling).fullmatch, names)):
            tools.append(tool)
            for name in filter(re.compile(f"{telling}|{plain}").fullmatch, names):
                logged[name] = f"is part of the log of {tools[0]}. {HOW_TO_USE}"
    return logged


@dataclass(frozen=True)
class LabelMatches:
    """The features that settle the label on their own.

    Args:
        twins: Those whose values map one to one onto the classes. One with a name such as
            `label_text` may differ in some rows, as it does once labels have been corrected.
        predictors: The others, such as a measurement with a threshold.
    """

    twins: list[str]
    predictors: list[str]


def match_label(
    records: Records, label_column: str, labels: np.ndarray, groups: np.ndarray | None
) -> LabelMatches:
    """Compare each feature with `labels` [N], in which -1 is none. `groups` [N] number persons."""
    matches = LabelMatches([], [])
    rows = np.flatnonzero(labels >= 0)
    class_sizes = np.bincount(labels[rows])
    if groups is not None and len(rows):  # A person's visits are no further evidence.
        pairs = np.unique(groups[rows] * len(class_sizes) + labels[rows])
        class_sizes = np.bincount(pairs % len(class_sizes))
    class_sizes = class_sizes[class_sizes > 0]
    log_odds = _log_arrangements(class_sizes) - math.lgamma(len(class_sizes) + 1)
    if log_odds < math.log(MIN_ODDS * len(records.columns)):
        return matches
    sample = np.random.default_rng(0).choice(rows, min(len(rows), SAMPLE_ROWS), replace=False)
    label_name = f"(labels?|{re.escape(label_column)})"
    copy_name = re.compile(rf"({COPY_WORD}[\W_]?)?{label_name}([\W_]?{COPY_WORD})?")
    for column, values in zip(records.columns, records.values.T, strict=True):
        is_category = column.categories is not None
        # The sample rules out most columns, so that few are compared in full.
        share = _one_to_one_share(values[sample], labels[sample], len(class_sizes))
        if share >= MIN_COPIED_SHARE / 2:
            share = _one_to_one_share(values[rows], labels[rows], len(class_sizes))
        if share == 1 or (share >= MIN_COPIED_SHARE and copy_name.fullmatch(column.name)):
            matches.twins.append(column.name)
        elif share >= MIN_NOTED_SHARE or all(
            _separates_classes(values[part], labels[part], is_category) for part in (sample, rows)
        ):
            matches.predictors.append(column.name)
    return matches


def match_outcomes(
    records: Records, label_column: str, outcomes: Outcomes, groups: np.ndarray | None
) -> LabelMatches:
    """Compare each feature with the value or the time, with the event, and with each tag."""
    has_outcome = outcomes.positions >= 0
    flags = [] if outcomes.events is None else [outcomes.events == 1]
    if outcomes.tags and outcomes.texts:
        records = _keep_flags(records)  # Each feature against each tag would take too long.
        tag_lists = [text.split(SEPARATOR) for text in outcomes.texts]
        for tag in outcomes.tags[:MAX_TAGS_MATCHED] if records.columns else ():
            flags.append(np.array([tag in tags for tags in tag_lists])[outcomes.positions])
    found = [
        match_label(records, label_column, np.where(has_outcome, flag, -1), groups)
        for flag in flags
    ]
    if outcomes.numbers is not None:
        found.append(_match_numbers(records, np.where(has_outcome, outcomes.numbers, np.nan)))
    twins = dict.fromkeys(name for matches in found for name in matches.twins)
    predictors = dict.fromkeys(name for matches in found for name in matches.predictors)
    return LabelMatches(list(twins), [name for name in predictors if name not in twins])


def _keep_flags(records: Records) -> Records:
    """Return the last features that have at most two values. Outcomes tend to come last."""
    sample = records.values[:: len(records) // SAMPLE_ROWS + 1]
    is_flag = [len(np.unique(values[~np.isnan(values)])) <= 2 for values in sample.T]
    kept = np.flatnonzero(is_flag)[-MAX_FLAGS_MATCHED:]
    return Records([records.columns[index] for index in kept], records.values[:, kept])


def _match_numbers(records: Records, numbers: np.ndarray) -> LabelMatches:
    """Find the copies of `numbers` [N], and the features in the same order, such as their log."""
    matches = LabelMatches([], [])
    rows = np.flatnonzero(~np.isnan(numbers))
    rows = rows[:: len(rows) // SAMPLE_ROWS + 1]
    rows = rows[numbers[rows].argsort()]
    if len(np.unique(numbers[rows])) < MIN_VALUES_MATCHED:
        return matches
    for column, values in zip(records.columns, records.values[rows].T, strict=True):
        steps = np.diff(values)
        is_ordered = (steps >= 0).all() or (steps <= 0).all()
        if (
            column.categories is None
            and is_ordered
            and np.count_nonzero(steps) >= MIN_VALUES_MATCHED
        ):
            is_copy = np.array_equal(values, numbers[rows])
            (matches.twins if is_copy else matches.predictors).append(column.name)
    return matches


def _log_arrangements(class_sizes: np.ndarray) -> float:
    """Return the logarithm of the number of ways to deal these labels to their rows."""
    return math.lgamma(class_sizes.sum() + 1) - sum(math.lgamma(size + 1) for size in class_sizes)


def _one_to_one_share(values: np.ndarray, labels: np.ndarray, class_count: int) -> float:
    """Return how well each class keeps to a value of its own: the least share of a class's rows.

    A gap is a value if a class would otherwise have none, as in a column of "x" and nothing.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > class_count + 1:
        return 0.0
    classes, labels = np.unique(labels, return_inverse=True)
    is_counted = ~np.isnan(values)
    if len(np.unique(labels[is_counted])) < len(classes):
        is_counted[:] = True
    pairs, counts = np.unique((labels * len(distinct) + codes)[is_counted], return_counts=True)
    pair_labels, pair_codes = np.divmod(pairs, len(distinct))
    order = np.lexsort((-counts, pair_labels))
    commonest = order[np.unique(pair_labels[order], return_index=True)[1]]
    if len(set(pair_codes[commonest])) < len(classes) or 2 * is_counted.sum() < len(values):
        return 0.0
    return float((counts[commonest] / np.bincount(labels[is_counted])).min())


def _separates_classes(values: np.ndarray, labels: np.ndarray, is_category: bool) -> bool:
    """Return whether each category, or each of a few ranges of a number, has one class."""
    present = np.flatnonzero(~np.isnan(values))
    order = present[np.argsort(values[present])]
    is_new_value, is_new_label = np.diff(values[order]) != 0, np.diff(labels[order]) != 0
    if 2 * len(present) < len(values) or np.any(is_new_label & ~is_new_value):
        return False
    class_count = len(np.unique(labels))
    if len(np.unique(labels[present])) < class_count:
        return False
    if is_category:
        return 5 * int(is_new_value.sum()) < len(present)
    return int(is_new_label.sum()) == class_count - 1
