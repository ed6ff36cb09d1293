"""Figures, sized for a paper. A method has one colour and one marker in all of them."""

import math
import textwrap
import zlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from ffscil.protocol import metrics
from ffscil.registry import built_in_methods
from ffscil.reporting.collect import Entry
from ffscil.reporting.tables.accuracy import METRIC_NAMES, View, entry_name, first_session, variant_headings
from ffscil.reporting.tables.costs import total_bytes

COLUMN_WIDTH, TEXT_WIDTH = 3.3, 5.5  # inches
STYLE: Any = {
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "figure.titlesize": 7.5,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # names stay text
    "figure.constrained_layout.use": True,
}
# Okabe and Ito's palette, Paul Tol's muted one, and further hues. Markers differ too, so nothing rests on colour alone.
COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288",
    "#999933", "#882255", "#777777", "#44AA99", "#AA4499", "#000000", "#CC6677", "#117733",
    "#663300", "#EE3377", "#88CCEE", "#DDCC77", "#CC3311", "#004488", "#EE8866", "#66AA00",
    "#7B68EE", "#AAAAAA", "#006666", "#FF99CC", "#997700",
)  # fmt: skip
# A triple gives the number of corners, the form (0 for a polygon, 1 for a star, 2 for an asterisk) and an angle.
MARKERS: tuple[Any, ...] = (
    *"v^<>spDhPX*do8H", (4, 1, 0), (6, 1, 0), (3, 1, 0), (3, 1, 180), (4, 1, 45), (5, 0, 180), (5, 1, 180),
    (8, 1, 0), (5, 2, 0), (6, 2, 0), (8, 2, 0), (3, 0, 15), (4, 0, 22),
)  # fmt: skip
LINE_STYLES = ("-", "--", ":", "-.")
MOST_CURVES = 8  # in one panel; more are split by family
FAMILY_WIDTH = TEXT_WIDTH / 4  # the least that a family's title and legend need
LEGEND_LETTERS = 16  # in a line of a family's legend; a wider legend would squeeze every panel
VIT_FAMILIES = {"Prompt": "ViT with prompts", "Params (A,B)": "ViT with LoRA", "None": "Frozen ViT"}  # by `trainable`


def method_style(name: str) -> dict[str, Any]:
    methods = built_in_methods()
    known = sorted(methods, key=lambda name: methods[name].info.on_request)  # so that a new rival restyles no Table 1
    if name in known:
        return {"color": COLOURS[known.index(name) % len(COLOURS)], "marker": MARKERS[known.index(name) % len(MARKERS)]}
    code = zlib.crc32(name.encode())
    return {"color": COLOURS[code % len(COLOURS)], "marker": "1234+x"[code // len(COLOURS) % 6]}


def panels(count: int, height: float = 1.9, most_across: int = 3, legend_entries: int = 0) -> tuple[Figure, list[Axes]]:
    across = min(count, most_across)
    down = math.ceil(count / across)
    legend = 0.15 * math.ceil(legend_entries / (3 if count == 1 else 5))
    figure = Figure(figsize=(COLUMN_WIDTH if count == 1 else TEXT_WIDTH, down * height + legend + 0.2))
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def add_legend(figure: Figure) -> None:
    lines = {str(line.get_gid()): line for axes in figure.axes for line in axes.lines if line.get_gid()}
    if lines:
        across = 3 if figure.get_figwidth() < TEXT_WIDTH else 5
        across = min(across, max(1, int(figure.get_figwidth() * 15 / (max(map(len, lines)) + 5))))
        figure.legend(
            lines.values(), lines.keys(), loc="outside lower center", ncols=across, frameon=False, columnspacing=1
        )


def draw_line(
    axes: Axes, x: Sequence[float], y: Sequence[float], name: str, method: str, line_style: str = "-"
) -> None:
    axes.plot(x, y, gid=name, linewidth=0.9, markersize=3.2, linestyle=line_style, **method_style(method))
    axes.grid(True)


def _mean_curve(view: View, entry: Entry, metric: str) -> tuple[range, list[float]]:
    means = np.mean(list(view.rows(entry, metric).values()), 0).tolist()
    return range(first_session(metric), first_session(metric) + len(means)), means


def _metric_label(metric: str) -> str:
    name = METRIC_NAMES[metric].replace("mean accuracy", "mean")
    return name if metric == "novel_loss" else f"{name} (%)"


def family(entry: Entry) -> str:
    if entry.method.backbone == "cnn":
        return "CNN"
    return VIT_FAMILIES.get(entry.method.trainable, "Other ViT methods")


def _draw_family(axes: Axes, view: View, group: Sequence[Entry], name: str, metric: str) -> None:
    """With its backbone's floor in grey, if that belongs to another panel, so that panels can be compared."""
    own = [entry for entry in group if family(entry) == name]
    for entry in own:
        draw_line(axes, *_mean_curve(view, entry, metric), entry.method.label, entry.method.name)
        axes.lines[-1].set_markersize(2.4)  # the panels are narrow
    for entry in group:
        is_floor = any(floor.name == entry.method.name for floor in view.guard.floors)
        if is_floor and own and family(entry) != name and entry.method.backbone == own[0].method.backbone:
            curve = _mean_curve(view, entry, metric)
            axes.plot(*curve, gid=entry.method.label, color="0.55", linestyle="--", linewidth=0.8, zorder=1.9)


def curves_by_family(view: View) -> Figure:
    """A column for each family of methods, above its own legend, and a row for each variant and metric."""
    groups = [run for group in view.by_variant() if (run := [entry for entry in group if view.rows(entry)])]
    families = list(dict.fromkeys(family(entry) for group in groups for entry in group))
    cells = [(metric, group) for group in groups for metric in view.output.metrics]
    heights = [2.4 if len(cells) == 1 else 1.65] * len(cells) + [0.8]
    figure = Figure(figsize=(max(TEXT_WIDTH, FAMILY_WIDTH * len(families)), sum(heights) + 0.3))
    grid = figure.add_gridspec(len(heights), len(families), height_ratios=heights)
    lines: dict[str, dict[str, Any]] = {name: {} for name in families}
    for row, (metric, group) in enumerate(cells):
        first = figure.add_subplot(grid[row, 0])
        first.set_ylabel(_metric_label(metric))
        if len(groups) > 1:
            first.set_ylabel(", ".join(variant_headings(group)) + "\n" + first.get_ylabel())
        for column, name in enumerate(families):
            axes = figure.add_subplot(grid[row, column], sharex=first, sharey=first) if column else first
            _draw_family(axes, view, group, name, metric)
            lines[name] |= {str(line.get_gid()): line for line in axes.lines}
            axes.set(title=name if row == 0 else "", xlabel="Session" if row == len(cells) - 1 else "")
            axes.tick_params(labelleft=column == 0)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for column, own in enumerate(lines.values()):
        (axes := figure.add_subplot(grid[-1, column])).set_axis_off()
        labels = [textwrap.fill(label, LEGEND_LETTERS) for label in own]
        axes.legend(own.values(), labels, loc="upper left", frameon=False, borderaxespad=0, borderpad=0)
    return figure


def curves(view: View) -> Figure:
    """Figures 4, 5 and 6: a panel for each metric and variant."""
    groups = view.by_variant()
    if not view.output.compare and any(len([e for e in group if view.rows(e)]) > MOST_CURVES for group in groups):
        return curves_by_family(view)
    if view.output.compare:
        names = dict.fromkeys(entry.variant.group for entry in view.entries)
        groups = [[entry for entry in view.entries if entry.variant.group == name] for name in names]
    cells = [(metric, group) for group in groups for metric in view.output.metrics]
    figure, all_axes = panels(len(cells), 2.2 if len(cells) == 1 else 2.0, legend_entries=len(groups[0]))
    for axes, (metric, group) in zip(all_axes, cells, strict=True):
        for position, entry in enumerate(group):
            if view.rows(entry, metric):
                line_style = LINE_STYLES[(len(group) - 1 - position) % len(LINE_STYLES)] if view.output.compare else "-"
                sessions, means = _mean_curve(view, entry, metric)
                draw_line(axes, sessions, means, entry_name(entry, view), entry.method.name, line_style)
        if len(groups) > 1:
            axes.set_title(group[0].variant.group if view.output.compare else "\n".join(variant_headings(group)))
        axes.set(xlabel="Session", ylabel=_metric_label(metric))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(figure)
    return figure


def heatmap(view: View) -> Figure:
    """Each task's accuracy in each session, with forgetting."""
    entries = [entry for entry in view.entries if view.rows(entry)]
    figure, all_axes = panels(len(entries), 2.4 if len(entries) == 1 else 1.45, most_across=4)
    for axes, entry in zip(all_axes, entries, strict=True):
        matrices = [record.task_matrix(view.protocol) for record in entry.records.values()]
        size = len(matrices[0])
        padded = np.mean([[row + [math.nan] * (size - len(row)) for row in matrix] for matrix in matrices], 0)
        image = axes.imshow(padded.T, vmin=0, vmax=100, cmap="cividis")
        axes.set_title(f"{entry_name(entry, view)}\nforgetting {fmean(map(metrics.forgetting, matrices)):.1f}")
        axes.set(xlabel="Session", ylabel="Task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    figure.colorbar(image, ax=all_axes, label="Accuracy (%)", shrink=0.8, aspect=30)
    return figure


def _mean_average(view: View, entry: Entry) -> float:
    return fmean(map(metrics.average, view.rows(entry).values()))


def accuracy_against_bytes(view: View) -> Figure:
    figure, (axes,) = panels(1, 2.2, legend_entries=len(view.entries))
    for entry in view.entries:
        if view.rows(entry):
            sent = fmean(entry.by_seed(total_bytes).values())
            draw_line(axes, [sent], [_mean_average(view, entry)], entry.method.label, entry.method.name, "")
            axes.lines[-1].set_markersize(5)
    axes.set(xscale="log", xlabel="All traffic of a run, up and down", ylabel="Avg (%)")
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.minorticks_off()
    low, high = axes.get_xlim()
    axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    add_legend(figure)
    return figure


def partition_map(view: View) -> Figure:
    """The training images of each class that each client held in the rounds that drew it."""
    groups = [
        (group, record)
        for group in view.by_variant()
        if (record := next(filter(None, (e.any_record for e in group)), None))
    ]
    figure, all_axes = panels(len(groups), 1.5)
    for axes, (group, record) in zip(all_axes, groups, strict=True):
        held = np.full((record.clients, record.shape.class_count), math.nan)
        for client, counts in record.holdings.items():
            held[client, list(counts)] = list(counts.values())
        image = axes.imshow(held, aspect="auto", cmap="cividis", vmin=0, interpolation="nearest")
        axes.set(title=f"{', '.join(variant_headings(group))}\nseed {record.seed}", xlabel="Class", ylabel="Client")
        for axis in (axes.xaxis, axes.yaxis, figure.colorbar(image, ax=axes).ax.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    return figure
