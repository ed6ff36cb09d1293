"""Figures of accuracy against something else: bytes, epsilon, or a setting of a grid."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, StrMethodFormatter

from ffscil.reporting.figures.style import DASHES, LineStyle, add_legend, draw_line, method_style, panels
from ffscil.reporting.render.table import Number
from ffscil.reporting.sources.entry import Entry, total_bytes, uploaded_bytes
from ffscil.reporting.tables.accuracy import average_cell
from ffscil.reporting.tables.grid import axis_name, grid_average, grid_lines, grid_values, is_number, metric_label
from ffscil.reporting.view import View
from ffscil.sweeps.grid import value_text

AVERAGE = "Average accuracy (%)"
LOG_AXIS_RATIO = 20  # of the largest value to the smallest
MOST_TICKS = 8  # with more values, an axis has its usual ticks
BARS = "Bars are 95% intervals."


def _draw_means(axes: Axes, places: Sequence[float], means: Sequence[Number], name: str, style: LineStyle) -> None:
    """Draw a line with a gap for each missing run. A point that has a 95% interval shows it as a bar."""
    draw_line(axes, places, [mean.mean if mean.values else math.nan for mean in means], name, style)
    for place, mean in zip(places, means, strict=True):
        if mean.interval:
            axes.vlines(
                place, mean.mean - mean.interval, mean.mean + mean.interval, color=style["color"], linewidth=0.6
            )


def _draw_method(axes: Axes, view: View, points: Sequence[tuple[float, Entry]]) -> None:
    places, entries = zip(*sorted(points, key=lambda point: point[0]), strict=True)
    name = view.method_name(entries)
    style = method_style(entries[0].method.name, name.is_ours)
    if len(points) == 1:
        style |= {"linestyle": "", "markersize": 7 if name.is_ours else 4.5}
    _draw_means(axes, places, [average_cell(view.rows(entry)) for entry in entries], name.in_paper, style)


def _methods_with_runs(view: View) -> list[list[Entry]]:
    return [scored for entries in view.by_method() if (scored := view.scored(entries))]


def _lay_out_bytes(axes: Axes, name: str) -> None:
    axes.set(xscale="log", xlabel=name, ylabel=AVERAGE)
    low, high = axes.get_xlim()
    axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.minorticks_off()


def accuracy_against_bytes(view: View) -> Figure:
    figure, (axes,) = panels(1, 2.1)
    for entries in _methods_with_runs(view):
        _draw_method(axes, view, [(fmean(entry.by_seed(total_bytes).values()), entry) for entry in entries])
    _lay_out_bytes(axes, "Traffic of a run, up and down")
    add_legend(figure)
    return figure


def accuracy_against_uploads(view: View) -> Figure:
    figure, (axes,) = panels(1, 2.1)
    for entries in _methods_with_runs(view):
        points = [(fmean(entry.by_seed(uploaded_bytes).values()), entry) for entry in entries]
        _draw_method(axes, view, points)
        for place, entry in points:
            at = (place, average_cell(view.rows(entry)).mean)
            axes.annotate(str(entry.plan.settings.upload.bits), at, (1.5, 2.5), textcoords="offset points")
    _lay_out_bytes(axes, "Uploads of a run")
    add_legend(figure)
    return figure


def accuracy_against_epsilon(view: View) -> Figure:
    figure, (axes,) = panels(1, 2.1)
    for entries in _methods_with_runs(view):
        points = [(entry.plan.settings.privacy.epsilon, entry) for entry in entries]
        if private := [(epsilon, entry) for epsilon, entry in points if epsilon]:
            _draw_method(axes, view, private)
        for entry in (entry for epsilon, entry in points if not epsilon):
            name = view.method_name([entry])
            style: LineStyle = method_style(entry.method.name, name.is_ours) | {"linestyle": ":", "marker": ""}
            axes.axhline(average_cell(view.rows(entry)).mean, gid="" if private else name.in_paper, **style)
    axes.set(xscale="log", xlabel="Privacy budget \N{GREEK SMALL LETTER EPSILON} for each image", ylabel=AVERAGE)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.minorticks_off()
    epsilons = sorted({entry.plan.settings.privacy.epsilon for entry in view.entries} - {0})
    if len(epsilons) <= MOST_TICKS:
        axes.set_xticks(epsilons)
    add_legend(figure)
    return figure


def _lay_out_values(axes: Axes, values: list[Any]) -> list[float]:
    """Put a setting's values on the horizontal axis, and return the place of each."""
    texts = [value_text(value) for value in values]
    if not all(map(is_number, values)):
        axes.set_xticks(range(len(values)), texts, rotation=30, horizontalalignment="right")
        return list(range(len(values)))
    if values[0] > 0 and values[-1] / values[0] >= LOG_AXIS_RATIO:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.minorticks_off()
    if len(values) <= MOST_TICKS:
        axes.set_xticks(values, texts)
    return values


def metric_against_setting(view: View) -> Figure:
    """Draw a panel for each metric. The lines of one method share its colour, and differ in their dashes."""
    lines = [line for line in grid_lines(view) if view.scored(list(line.entries.values()))]
    values = grid_values(view)
    figure, all_axes = panels(len(view.output.metrics), 2.1)
    for axes, metric in zip(all_axes, view.output.metrics, strict=True):
        places, drawn = _lay_out_values(axes, values), Counter[str]()
        for line in lines:
            name, method = line.name(view), next(iter(line.entries.values())).method.name
            style = method_style(method, name.is_ours) | {"linestyle": DASHES[drawn[method] % len(DASHES)]}
            means = [grid_average(view, line.entries.get(value_text(value)), metric) for value in values]
            _draw_means(axes, places, means, name.in_paper, style)
            drawn[method] += 1
        axes.set(xlabel=axis_name(view).printed, ylabel=metric_label(metric))
    add_legend(figure)
    return figure
