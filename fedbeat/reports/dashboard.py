"""A W&B workspace that sets methods side by side."""

from typing import Any

from fedbeat.errors import UserError
from fedbeat.extras import install_command
from fedbeat.reports.figures import title

CURVES = ("test_accuracy", "holdout_agreement", "loss")
RESULTS = ("test_accuracy", "holdout_agreement", "seconds", "bytes")
DIAGNOSTICS = ("extract/extracted", "extract/pseudo_label_accuracy", "estimate/transition_error")


def workspace(entity: str, project: str, group: str | None = None) -> Any:
    """A `wandb_workspaces` workspace, not yet saved. Runs are grouped by setting and method."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as spaces
    except ImportError as error:
        raise UserError(
            f"The dashboard needs {error.name}: {install_command('dashboard')}"
        ) from error

    def bars(key: str) -> Any:
        name = title(key.removeprefix("result/"))
        return panels.BarPlot(title=name, metrics=[key], groupby_rangefunc="stddev")

    def curve(key: str, x: str = "round") -> Any:
        return panels.LinePlot(title=title(key), x=x, y=[key], groupby_rangefunc="stddev")

    sections = {
        "Results": [
            panels.WeavePanelSummaryTable(table_name="comparison"),
            *(bars(f"result/{name}") for name in RESULTS),
        ],
        "Over the rounds": [curve(name) for name in CURVES],
        "Label noise": [
            panels.MediaBrowser(title="Estimated and true T", media_keys=["transition"]),
            *map(bars, DIAGNOSTICS),
            curve("estimate/holdout_loss", "estimate/round"),
        ],
        "FedMD": [
            curve(f"collaborate/{name}", "collaborate/round")
            for name in ("test_accuracy", "digest_loss")
        ],
        "Clients": [panels.WeavePanelSummaryTable(table_name="clients")],
    }
    return spaces.Workspace(
        entity=entity,
        project=project,
        name=f"fedbeat: {group or 'all runs'}",
        sections=[spaces.Section(name=n, panels=own, is_open=True) for n, own in sections.items()],
        runset_settings=spaces.RunsetSettings(
            filters=spaces.And(spaces.Metric("Group") == group) if group else "",
            groupby=[spaces.Config("setting"), spaces.Config("method")],
        ),
    )


def is_logged_in() -> bool:
    """It asks neither the user nor the network."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def save_workspace(entity: str | None, project: str, group: str | None) -> str:
    """Save it in the account of the user who is logged in, and return its address."""
    import wandb

    if not is_logged_in():
        raise UserError(
            "Saving a dashboard needs a W&B login: run `wandb login`. Without an account, "
            "`fedbeat report` draws the same plots."
        )
    try:
        return workspace(entity or wandb.Api().default_entity or "", project, group).save().url
    except wandb.errors.Error as error:
        raise UserError(f"W&B did not save the dashboard: {error}") from error
