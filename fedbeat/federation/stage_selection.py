"""Which of a method's stages one call of `fit` runs."""

from collections.abc import Collection, Sequence
from typing import Any, cast

from fedbeat.errors import require
from fedbeat.federation.stage import Stage
from fedbeat.runs.folder import RunFolder


def select_stages(
    folder: RunFolder, name: str | None, reused: Sequence[str], undone: Collection[str] = ()
) -> list[Stage[Any]]:
    """Return all wanted stages, or the named one if the stages that it needs are finished.

    Args:
        reused: The stages that will be copied from another run.
        undone: The finished stages that a revision is about to reopen.
    """
    stages = cast(dict[str, Stage[Any]], folder.stages)
    if name is None:
        return [stage for stage in stages.values() if stage.is_wanted]
    require(
        name in folder.stages,
        f"This method has no stage '{name}'. Its stages: {', '.join(folder.stages)}.",
    )
    needs = folder.needs(folder.stages[name])
    finished = {*reused, *filter(folder.is_finished, needs)} - set(undone)
    missing = [stage for stage in needs if stage not in finished]
    require(
        not missing,
        f"The stage {name} comes after {' and '.join(missing)}, which {folder.path} has not "
        "finished with these options. Run that first with the same --run_dir, or name a run that "
        "has with --from_run.",
    )
    return [stages[name]]
