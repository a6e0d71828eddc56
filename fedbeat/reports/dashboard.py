"""A W&B workspace that sets methods side by side."""

from typing import Any

from fedbeat.errors import UserError
from fedbeat.extras import install_command
from fedbeat.reports.metric_names import metric_title
from fedbeat.runs.metrics import HEADLINES

DIAGNOSTICS = ("extract/extracted", "extract/pseudo_label_accuracy", "estimate/transition_error")


def build_workspace(
    entity: str, project: str, group: str | None = None, target: str = "classes"
) -> Any:
    """Return an unsaved `wandb_workspaces` workspace, which groups runs by setting and method."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as spaces
    except ImportError as error:
        raise UserError(
            f"The dashboard needs {error.name}: {install_command('dashboard')}"
        ) from error

    def bar_plot(key: str) -> Any:
        name = metric_title(key.removeprefix("result/"))
        return panels.BarPlot(title=name, metrics=[key], groupby_rangefunc="stddev")

    def line_plot(key: str, x: str = "round") -> Any:
        return panels.LinePlot(title=metric_title(key), x=x, y=[key], groupby_rangefunc="stddev")

    sections = {
        "Results": [
            panels.WeavePanelSummaryTable(table_name="comparison"),
            *(bar_plot(f"result/{name}") for name in (*HEADLINES[target], "seconds", "bytes")),
        ],
        "Over the rounds": [line_plot(name) for name in (*HEADLINES[target], "loss")],
        "Label noise": [
            panels.MediaBrowser(title="Estimated and true T", media_keys=["transition"]),
            *map(bar_plot, DIAGNOSTICS),
            line_plot("estimate/holdout_loss", "estimate/round"),
        ],
        "FedMD": [
            line_plot(f"collaborate/{name}", "collaborate/round")
            for name in (HEADLINES[target][0], "digest_loss")
        ],
        "Clients": [panels.WeavePanelSummaryTable(table_name="clients")],
    }
    if target != "classes":
        del sections["Label noise"]
    return spaces.Workspace(
        entity=entity,
        project=project,
        name=f"fedbeat: {group or 'all runs'}",
        sections=[
            spaces.Section(name=name, panels=section_panels, is_open=True)
            for name, section_panels in sections.items()
        ],
        runset_settings=spaces.RunsetSettings(
            filters=spaces.And(spaces.Metric("Group") == group) if group else "",
            groupby=[spaces.Config("setting"), spaces.Config("method")],
        ),
    )


def is_logged_in() -> bool:
    """Return whether W&B has a stored login, without asking the user or the network."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def save_workspace(
    entity: str | None, project: str, group: str | None, target: str = "classes"
) -> str:
    """Save the workspace in the account of the user who is logged in, and return its URL."""
    import wandb

    if not is_logged_in():
        raise UserError(
            "Saving a dashboard needs a W&B login: run `wandb login`. Without an account, "
            "`fedbeat report` draws the same plots."
        )
    try:
        entity = entity or wandb.Api().default_entity or ""
        return build_workspace(entity, project, group, target).save().url
    except wandb.errors.Error as error:
        raise UserError(f"W&B did not save the dashboard: {error}") from error
