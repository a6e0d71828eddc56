"""What the report says a model is: its data, its privacy, its limits, and how to run it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fedbeat.listing import format_list
from fedbeat.privacy.exposure import describe_study, who_learns_what
from fedbeat.privacy.options import Privacy
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.sections import Section
from fedbeat.runs.run import Run

MAX_NAMES = 30
OUTCOMES = {
    "classes": "one of these classes: {}",
    "number": "a number",
    "survival": "the time to an event",
    "labels": "any of these labels: {}",
}


def model_card_section(run: Run, evaluation: Evaluation) -> Section:
    """Return the card. It states only what the run's folder shows to be true of this run."""
    topics = {
        "The model and its data": list(_describe_model(run)),
        "Privacy": list(_describe_privacy(run, evaluation)),
        "Limits": list(_describe_limits(run)),
    }
    # A report is passed on, so it names the run's folder without the path to it.
    folder = shlex.quote(run.path.absolute().name)
    if run.by_client:
        folder += " --client NAME"
    rows = "NEW_ROWS.csv" if run.data["description"]["columns"] else "NEW_DATA"
    commands = [
        f"fedbeat predict {folder} --input {rows} --output predictions.csv",
        f"fedbeat export {folder} --output model.onnx",
    ]
    return Section("Model card", "", topics=topics, commands=commands)


def name_source(run: Run) -> str:
    """Return the name of a run's data, without the path to it."""
    if run.data["role"] != "simulation":
        return "the sites' own data"
    source = str(run.config["data"]["source"])
    return "data given in Python" if source.startswith("<") else Path(source).name or source


def _describe_model(run: Run) -> Iterator[str]:
    description, summary = run.data["description"], run.summary
    outcome = OUTCOMES[run.target].format(format_list(description["classes"], limit=MAX_NAMES))
    yield f"It predicts {outcome}. The method is {summary['method']}."
    if columns := [column["name"] for column in description["columns"]]:
        yield f"It reads these columns: {format_list(columns, limit=MAX_NAMES)}."
    else:
        yield f"It reads one {description['kind']} at a time."
    sizes, held_out = description["sizes"], description["held_out"]
    trained = sum(sizes.values()) - (run.figure("left_out") or 0)  # GLM skips rows with a gap.
    yield (
        f"It was trained on {'about ' * run.has_epsilon}{trained:,.0f} rows of "
        f"{name_source(run)}, at {len(sizes):,} client{'s' * (len(sizes) != 1)}."
        + (f" Another {held_out:,} rows were held out." if held_out and not run.has_epsilon else "")
    )
    if description["checked"]:
        yield f"{description['checked']:,} of the labels were checked in a review."


def _describe_privacy(run: Run, evaluation: Evaluation) -> Iterator[str]:
    description, spent = run.data["description"], run.summary["privacy"]
    if run.data["role"] != "simulation":
        privacy = Privacy.of(run.config["trainer"]["privacy"])
        yield from who_learns_what(privacy, len(description["sizes"]), description)
        yield "Each site's privacy/record.txt lists the messages that left that site."
    else:
        yield (
            "The clients were simulated on one machine, which read all rows. The run's folder "
            "holds every client's private state."
        )
        if run.has_epsilon:
            yield (
                f"Training had differential privacy, with ε = {spent['epsilon']:.3f} and "
                f"δ = {spent['delta']:g}. That counts this run alone."
            )
            if study := run.config["data"].get("schema"):
                yield describe_study(study, has_epsilon=True)
        else:
            yield "There is no differential privacy, so the model can reveal single rows."
    if run.has_epsilon and (evaluation.overall or evaluation.warnings or run.figure("scored")):
        yield "The metrics and findings on this page have no noise, and ε does not cover them."


def _describe_limits(run: Run) -> Iterator[str]:
    description = run.data["description"]
    if not run.figure("scored"):
        yield "No separate test data was scored. Give some with --data.test for a stricter check."
    if not description["checked"]:
        yield "No label was checked in this run, so metrics are against labels that may be wrong."
    if description["withheld"]:
        names = format_list(description["withheld"], limit=MAX_NAMES)
        yield f"These columns are not used, since they would single out a few rows: {names}."
    yield (
        "The figures hold for rows like these. Check the model anew at another site, in another "
        "population, or when the way of measuring changes."
    )
    yield "The model has learnt associations. It does not tell what a treatment would change."
