"""Figures, sized for a paper. A method has one colour and one marker in all of them."""

import math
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
from ffscil.reporting.accuracy_tables import METRIC_NAMES, View, entry_name, first_session, variant_headings
from ffscil.reporting.collect import Entry
from ffscil.reporting.cost_tables import total_bytes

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
# Okabe and Ito's palette and Paul Tol's muted one. Markers differ too, so nothing rests on colour alone.
COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288",
    "#999933", "#882255", "#777777", "#44AA99", "#AA4499", "#000000", "#CC6677", "#117733",
)  # fmt: skip
MARKERS = "v^<>spDhPX*do8H"
LINE_STYLES = ("-", "--", ":", "-.")


def method_style(name: str) -> dict[str, Any]:
    known = list(built_in_methods())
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


def curves(view: View) -> Figure:
    """Figures 4, 5 and 6: a panel for each metric and variant."""
    groups = view.by_variant()
    if view.output.compare:
        names = dict.fromkeys(entry.variant.group for entry in view.entries)
        groups = [[entry for entry in view.entries if entry.variant.group == name] for name in names]
    cells = [(metric, group) for group in groups for metric in view.output.metrics]
    figure, all_axes = panels(len(cells), 2.2 if len(cells) == 1 else 2.0, legend_entries=len(groups[0]))
    for axes, (metric, group) in zip(all_axes, cells, strict=True):
        for position, entry in enumerate(group):
            if rows := list(view.rows(entry, metric).values()):
                sessions = range(first_session(metric), first_session(metric) + len(rows[0]))
                line_style = LINE_STYLES[(len(group) - 1 - position) % len(LINE_STYLES)] if view.output.compare else "-"
                draw_line(
                    axes, sessions, np.mean(rows, 0).tolist(), entry_name(entry, view), entry.method.name, line_style
                )
        if len(groups) > 1:
            axes.set_title(group[0].variant.group if view.output.compare else "\n".join(variant_headings(group)))
        axes.set(
            xlabel="Session",
            ylabel=METRIC_NAMES[metric].replace("mean accuracy", "mean") + " (%)" * (metric != "novel_loss"),
        )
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
        axes.set(title=", ".join(variant_headings(group)), xlabel="Class", ylabel="Client")
        for axis in (axes.xaxis, axes.yaxis, figure.colorbar(image, ax=axes).ax.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    return figure
