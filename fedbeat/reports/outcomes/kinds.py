"""The presentation of each kind of target but classes, and the sentences on a result."""

from collections.abc import Iterator, Sequence

from fedbeat.reports.evaluation import TEST_ROWS, Scores
from fedbeat.reports.outcomes.labels import LABELS
from fedbeat.reports.outcomes.number import NUMBER
from fedbeat.reports.outcomes.survival import SURVIVAL

PRESENTATIONS = {"number": NUMBER, "survival": SURVIVAL, "labels": LABELS}


def describe_scores(
    target: str, scores: Scores, names: Sequence[str], num_models: int = 1
) -> Iterator[str]:
    """Yield a heading that names the rows, and then the result in sentences.

    Args:
        names: The names of the labels, if the target has any.
        num_models: The number of clients' own models that have each scored all test rows.
    """
    num_models = num_models if scores.rows_name == TEST_ROWS else 1
    count = scores.metrics.get("scored")
    rows = f"{count / num_models:,.0f} {scores.rows_name}" if count else f"the {scores.rows_name}"
    models = f", over the {num_models} clients' own models" if num_models > 1 else ""
    yield f"On {rows}{models}:"
    yield from PRESENTATIONS[target].describe(scores.metrics, names)
    if scores.rows_name != TEST_ROWS:
        yield (
            "Wrong outcomes among these rows count against the model, and the rows may have "
            "helped to calibrate it. Rows given with --data.test are a stricter check."
        )
