"""Telling a reader that a run's options were not the same from its start."""

from fedbeat.runs.run import Run


def describe_revisions(run: Run) -> list[str]:
    """Return a sentence for each change of options while a stage was under way or finished."""
    sentences = []
    for revision in run.revisions:
        kept_rounds = revision["kept_rounds"].items()
        if moments := [f"round {round} of {stage}" for stage, round in kept_rounds if round]:
            changes = "; ".join(revision["changes"])
            sentences.append(f"After {' and '.join(moments)}, the options changed: {changes}.")
    return list(
        dict.fromkeys(sentences)
    )  # A --from_run that was killed and repeated is there twice.
