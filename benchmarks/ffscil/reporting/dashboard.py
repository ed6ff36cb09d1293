"""A saved wandb workspace with the paper's panels."""

from typing import Any

from ffscil.errors import UserError
from ffscil.protocol.metrics import PROTOCOLS, SESSION_METRICS
from ffscil.reporting.accuracy_tables import METRIC_NAMES
from ffscil.reporting.tracking import project_name, require_account


def build_workspace(entity: str, project: str) -> Any:
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels

    sections = [
        workspaces.Section(
            name=f"Protocol: {protocol}",
            is_open=True,
            panels=[
                panels.LinePlot(title=f"{METRIC_NAMES[metric]}, {protocol}", x="session", y=[f"{protocol}/{metric}"])
                for metric in (*SESSION_METRICS, "novel_loss")
            ]
            + [panels.BarPlot(title=f"Avg, {protocol}", metrics=[f"avg/{protocol}/accuracy"])],
        )
        for protocol in PROTOCOLS
    ]
    training = [
        panels.LinePlot(title=name, x="round", y=[name])
        for name in ("loss/total", "bytes/train/up", "bytes/train/down")
    ]
    routing = [panels.LinePlot(title=f"Routing, {name}", x="session", y=[f"{name}/routing"]) for name in PROTOCOLS[:2]]
    sections += [
        workspaces.Section(name="Routing", panels=routing),
        workspaces.Section(name="Training", panels=training),
    ]
    grouping = workspaces.RunsetSettings(groupby=[workspaces.Config("experiment"), workspaces.Config("method")])
    return workspaces.Workspace(
        entity=entity, project=project, name="ffscil", sections=sections, runset_settings=grouping
    )


def save_dashboard(entity: str | None) -> str:
    """The saved workspace's address."""
    try:
        wandb = require_account()
        if wandb.setup().settings._offline:
            raise RuntimeError("wandb is in offline mode")
        return build_workspace(entity or wandb.Api().default_entity, project_name()).save().url
    except Exception as error:
        raise UserError(f"Cannot save the dashboard: {error}. It needs a wandb account and the network.") from error
