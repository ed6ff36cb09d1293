"""A saved wandb workspace with the paper's panels, and the tables and figures of every mirrored report."""

from collections.abc import Sequence
from typing import Any

from ffscil.errors import UserError
from ffscil.protocol.metrics import PROTOCOLS, SESSION_METRICS
from ffscil.reporting.names import METRIC_NAMES
from ffscil.tracking.project import FINISHED, UNFINISHED, Mirror, Project, client, is_disabled, is_offline, project_name

VIEW = "ffscil"  # its name, and the end of its address
MOST_CURVES = 1000  # in a panel; wandb's default of 10 would leave methods out
TRAFFIC = {"total": "up and down", "up": "up", "down": "down"}


def _run_sections() -> list[Any]:
    from wandb_workspaces.reports import v2 as panels
    from wandb_workspaces.workspaces import Section

    # No band and no smoothing: wandb's bands are not the reports' intervals.
    mean: dict[str, Any] = {"groupby_aggfunc": "mean", "groupby_rangefunc": "none", "max_runs_to_show": MOST_CURVES}

    def line(title: str, metric: str, x: str = "session") -> Any:
        return panels.LinePlot(title=title, x=x, y=[metric], smoothing_type="none", ignore_outliers=False, **mean)

    sections = []
    for protocol in PROTOCOLS:
        lines = [
            line(f"{METRIC_NAMES[metric]}, {protocol}", f"{protocol}/{metric}")
            for metric in (*SESSION_METRICS, "novel_loss")
        ]
        bars = panels.BarPlot(
            title=f"Avg, {protocol}", metrics=[f"avg/{protocol}/accuracy"], max_bars_to_show=MOST_CURVES, **mean
        )
        sections.append(Section(name=f"Protocol: {protocol}", is_open=True, panels=[*lines, bars]))
    routing = [line(f"Routing, {protocol}", f"{protocol}/routing") for protocol in PROTOCOLS[:2]]
    traffic = [line(f"Bytes so far, {words}", f"traffic/{name}") for name, words in TRAFFIC.items()]
    return [
        *sections,
        Section(name="Routing", panels=routing),
        Section(name="Traffic", panels=traffic),
        Section(name="Training", panels=[line("Training loss", "loss/total", x="round")]),
    ]


def _report_section(report: Mirror) -> Any:
    from wandb_workspaces.reports import v2 as panels
    from wandb_workspaces.workspaces import Section

    shown = [
        panels.WeavePanelSummaryTable(table_name=key)
        if key.startswith("tables/")
        else panels.MediaBrowser(media_keys=[key], num_columns=1)
        for key in report.config["media"]
    ]
    return Section(name=f"Report: {report.config['report']}", is_open=True, panels=shown)


def build_workspace(entity: str, project: str, reports: Sequence[Mirror] = ()) -> Any:
    client()
    from wandb_workspaces import workspaces

    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=VIEW,
        sections=[*_run_sections(), *map(_report_section, reports)],
        settings=workspaces.WorkspaceSettings(max_runs=MOST_CURVES, point_visualization_method="downsampling"),
        runset_settings=workspaces.RunsetSettings(
            filters=[workspaces.Config("status").isin([FINISHED, UNFINISHED])], groupby=[workspaces.Config("curve")]
        ),
    )


def _save_over_earlier(workspace: Any) -> str:
    """Save the view under one fixed name, so that a project has one dashboard however often it is saved."""
    # The library draws a random name for a new view and cannot list views, so no public interface would find it again.
    workspace._internal_name = f"nw-{VIEW}-v"
    try:
        saved = type(workspace).from_url(workspace.url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
        return workspace.save().url
    saved.sections, saved.settings = workspace.sections, workspace.settings
    saved.runset_settings = workspace.runset_settings
    return saved.save().url


def save_dashboard(entity: str | None) -> str:
    """Save the workspace, and return its address."""
    try:
        if is_offline() or is_disabled():
            raise RuntimeError("wandb is offline or disabled by WANDB_MODE or its settings")
        project = Project(entity)
        reports = {one.config["run"]: one for one in project.find(kind="report") if one.config["status"] == FINISHED}
        in_order = [reports[name] for name in sorted(reports)]
        return _save_over_earlier(build_workspace(project.entity, project_name(), in_order))
    except Exception as error:
        raise UserError(f"Cannot save the dashboard: {error}. It needs a wandb account and the network.") from error
