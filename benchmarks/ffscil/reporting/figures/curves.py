"""Curves over the sessions or the rounds of a run, each with a band for its seeds."""

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import blended_transform_factory

from ffscil.plan import EVERY_ROUND
from ffscil.protocol.metrics import STRICT
from ffscil.reporting.figures.style import (
    TALLEST,
    TEXT_WIDTH,
    LineStyle,
    add_legend,
    draw_line,
    method_style,
    named_lines,
    numbered_style,
    panels,
    small_panels,
)
from ffscil.reporting.names import METRIC_NAMES, variant_headings
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.view import View, first_session
from ffscil.runs.record import Record

MOST_CURVES = 8  # in one panel; more are split by family
MOST_FAMILY_ROWS = 6  # more would not fit a page
MOST_LEGENDS = 4  # side by side; more families share one legend
VIT_FAMILIES = {"Prompt": "Prompts", "Params (A,B)": "LoRA", "None": "Frozen ViT"}  # by `trainable`
OTHER_FAMILY = "Other ViT"
BAND = "Bands reach one standard deviation over the seeds."
ROUND_ACCURACY = "The dashed line, on the right axis, is the strict test accuracy if the task ended with that round."
ROUND_ACCURACY_STYLE = {"color": "0.35", "linestyle": (0, (3, 1.2)), "linewidth": 0.8, "marker": "x", "markersize": 2}

Cell = tuple[str, list[Entry]]  # a metric, and the entries that are drawn together


def _draw_mean(axes: Axes, start: int, rows: Iterable[Sequence[float]], name: str, style: LineStyle) -> None:
    """Draw the mean of each seed's row, and its band."""
    values = np.array(list(rows))
    places, means = range(start, start + values.shape[1]), values.mean(0)
    draw_line(axes, places, means, name, style)
    if len(values) > 1:
        reach = values.std(0, ddof=1)
        axes.fill_between(places, means - reach, means + reach, color=style["color"], alpha=0.14, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _draw_entry(axes: Axes, view: View, entry: Entry, metric: str, style: LineStyle | None = None) -> None:
    style = style or method_style(entry.method.name, view.is_ours(entry))
    _draw_mean(axes, first_session(metric), view.rows(entry, metric).values(), view.name(entry).in_paper, style)


def _metric_label(metric: str) -> str:
    name = METRIC_NAMES[metric].replace("mean accuracy", "mean")
    return name if metric == "novel_loss" else f"{name} (%)"


def family(entry: Entry) -> str:
    if entry.method.backbone == "cnn":
        return "CNN"
    return VIT_FAMILIES.get(entry.method.trainable, OTHER_FAMILY)


def _draw_family(axes: Axes, view: View, cell: Cell, name: str) -> None:
    """Draw one family. So that panels can be compared, each has our method, or else its backbone's class means."""
    metric, group = cell
    own = [entry for entry in group if family(entry) == name and not view.is_ours(entry)]
    lower_bounds = [one.name for one in view.guard.floors if own and one.backbone == own[0].method.backbone]
    class_means = [entry for entry in group if entry.method.name in lower_bounds and family(entry) != name]
    for entry in [*own, *(list(filter(view.is_ours, group)) or class_means)]:
        _draw_entry(axes, view, entry, metric)


def _legends_below(figure: Figure, columns: Sequence[Sequence[Axes]]) -> float:
    """Put each column's legend at the figure's foot, and return the inches that they need."""
    legends = []
    for all_axes in columns:
        lines = named_lines(all_axes)
        labels = [textwrap.fill(name, 72 // len(columns) - 2) for name in lines]
        legend = all_axes[-1].legend(
            lines.values(), labels, loc="upper left", borderaxespad=0, borderpad=0, handlelength=1.6
        )
        legend.set_in_layout(False)
        legends.append(legend)
    inches = 0.03 + max(legend.get_window_extent().height for legend in legends) / figure.dpi
    for all_axes, legend in zip(columns, legends, strict=True):
        legend.set_bbox_to_anchor(
            (-0.08, inches), blended_transform_factory(all_axes[-1].transAxes, figure.dpi_scale_trans)
        )
    return inches


def _by_family(view: View, cells: Sequence[Cell]) -> Figure:
    """Give each family of methods a column above its own legend, and each variant and metric a row."""
    families = list(dict.fromkeys(family(entry) for _, group in cells for entry in group if not view.is_ours(entry)))
    families.sort(key=lambda name: name == OTHER_FAMILY)
    figure = Figure(figsize=(TEXT_WIDTH, TALLEST))
    grid = figure.add_gridspec(len(cells), len(families))
    columns: list[list[Axes]] = [[] for _ in families]
    for row, cell in enumerate(cells):
        first = figure.add_subplot(grid[row, 0])
        names = [*variant_headings(cell[1])] if len(cells) > len(view.output.metrics) else []
        names += [_metric_label(cell[0])] if len(view.output.metrics) > 1 or len(cells) == 1 else []
        first.set_ylabel("\n".join(textwrap.fill(name, max(14, 54 // len(cells))) for name in names))
        for column, name in enumerate(families):
            axes = figure.add_subplot(grid[row, column], sharex=first, sharey=first) if column else first
            _draw_family(axes, view, cell, name)
            axes.set(title=name if row == 0 else "", xlabel="Session" if row == len(cells) - 1 else "")
            axes.tick_params(labelleft=column == 0)
            columns[column].append(axes)
    if len(view.output.metrics) == 1 < len(cells):
        figure.supylabel(_metric_label(view.metric))
    below = _legends_below(figure, columns) if len(families) <= MOST_LEGENDS else add_legend(figure)
    row_height = min(1.7 if len(cells) == 1 else 1.3, (TALLEST - 0.3 - below) / len(cells))
    height = len(cells) * row_height + 0.3 + below
    figure.set_figheight(height)
    if not figure.legends:
        figure.set_layout_engine("constrained", rect=(0, below / height, 1, 1 - below / height))
    return figure


def _cells(view: View) -> list[Cell]:
    groups = view.by_variant()
    if view.output.compare:
        names = dict.fromkeys(entry.variant.group for entry in view.entries)
        groups = [[entry for entry in view.entries if entry.variant.group == name] for name in names]
    return [(metric, scored) for group in groups if (scored := view.scored(group)) for metric in view.output.metrics]


def curves(view: View) -> Figure:
    """Draw Figure 4, 5 or 6, with a panel for each metric and variant."""
    cells, compare = _cells(view), view.output.compare
    if not compare and len(cells) <= MOST_FAMILY_ROWS and any(len(group) > MOST_CURVES for _, group in cells):
        return _by_family(view, cells)
    figure, all_axes = panels(len(cells), 2.0 if len(cells) == 1 else 1.7 if len(cells) <= 6 else 1.25)
    # Variants of one method differ as methods do, and a label has one look in all panels.
    labels = list(dict.fromkeys(view.name(entry).printed for entry in view.entries))
    ours = {view.name(entry).printed for entry in view.entries if view.is_ours(entry)}
    for axes, (metric, group) in zip(all_axes, cells, strict=True):
        for entry in group:
            label = view.name(entry).printed
            style = method_style("", is_ours=True) if label in ours else numbered_style(labels.index(label))
            _draw_entry(axes, view, entry, metric, style if compare else None)
        if len(cells) > len(view.output.metrics):
            title = group[0].variant.group if compare else ", ".join(variant_headings(group))
            axes.set_title(textwrap.fill(title, 30))
        axes.set(xlabel="Session", ylabel=_metric_label(metric))
    add_legend(figure)
    return figure


def round_losses(record: Record) -> list[float]:
    """List the clients' mean training loss in each round of a run. It is NaN where a round trained nothing."""
    rounds = {(task.index, round_): 0.0 for task in record.shape.tasks for round_ in range(task.rounds)}
    trained = set()
    for exchange in record.exchanges:
        if exchange.losses and (place := (exchange.task, exchange.round)) in rounds:
            rounds[place] += exchange.losses.get("total", sum(exchange.losses.values()))
            trained.add(place)
    return [loss if place in trained else np.nan for place, loss in rounds.items()]


def trains(entry: Entry) -> bool:
    return any(exchange.losses for record in entry.records.values() for exchange in record.exchanges)


def round_accuracies(record: Record) -> list[float]:
    """List the strict accuracy after each round, which is NaN for a round that was not scored."""
    scores = {(one.task, one.round): one.accuracy for one in record.round_scores}
    for task, accuracy in zip(record.shape.tasks, record.row(STRICT), strict=True):
        scores[task.index, task.rounds - 1] = accuracy
    return [scores.get((task.index, round_), np.nan) for task in record.shape.tasks for round_ in range(task.rounds)]


def round_accuracies_by_seed(entry: Entry) -> list[list[float]]:
    return [round_accuracies(record) for record in entry.records.values() if record.full_settings[EVERY_ROUND]]


def with_rounds(entries: Sequence[Entry]) -> list[Entry]:
    """Keep the entries that have a loss or an accuracy for their rounds."""
    return [entry for entry in entries if trains(entry) or round_accuracies_by_seed(entry)]


def _draw_round_accuracies(axes: Axes, entry: Entry, is_last: bool) -> None:
    """Draw them against an axis on the right, which has one scale in all panels."""
    right = axes.twinx()
    if rows := round_accuracies_by_seed(entry):
        _draw_mean(right, 1, rows, "", ROUND_ACCURACY_STYLE)
    right.grid(False)
    right.spines["right"].set_visible(True)
    right.set(ylim=(0, 103), yticks=[0, 50, 100])
    place = axes.get_subplotspec()
    if is_last or (place and place.is_last_col()):
        right.set_ylabel("Accuracy (%)")
    else:
        right.tick_params(labelright=False)


def losses(view: View) -> Figure:
    """Draw each method's training loss in a panel of its own, since the methods minimise different things."""
    entries = with_rounds(view.entries)
    figure, all_axes = small_panels([view.panel_title(entry) for entry in entries], "Round", "Training loss")
    for axes, entry in zip(all_axes, entries, strict=True):
        records = list(entry.records.values())
        style = method_style(entry.method.name, view.is_ours(entry)) | {"linestyle": "-", "marker": "."}
        _draw_mean(axes, 1, map(round_losses, records), "", style | {"markersize": 2.5})
        if any(map(round_accuracies_by_seed, entries)):
            _draw_round_accuracies(axes, entry, is_last=entry is entries[-1])
        axes.grid(False, axis="x")
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(3) if trains(entry) else NullLocator())
        ends = np.cumsum([task.rounds for task in records[0].shape.tasks[:-1]]) + 0.5
        axes.vlines(ends, 0, 1, transform=axes.get_xaxis_transform(), color="0.8", linewidth=0.4, zorder=0)
    return figure
