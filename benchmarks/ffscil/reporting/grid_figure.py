"""The output kind "grid", which gives a table and a figure: each metric's Avg against one setting of a grid."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffscil.reporting.collect import Entry
from ffscil.reporting.figures import LINE_STYLES, add_legend, draw_line, panels
from ffscil.reporting.render.table import Block, Column, Number, Row, Table
from ffscil.reporting.seeds import seed_counts
from ffscil.reporting.tables.accuracy import METRIC_NAMES, View, average_cell
from ffscil.sweeps.grid import point_text, value_text

LOG_AXIS_RATIO = 20  # of the largest value to the smallest
MOST_TICKS = 8  # with more values, the axis has its usual ticks


@dataclass
class Line:
    """One method under one variant, with every other setting of the grid held still."""

    name: str
    method: str
    entries: dict[str, Entry] = field(default_factory=dict)  # by the text of the setting's value


def _lines(view: View) -> list[Line]:
    setting = view.output.setting
    several_variants = len({entry.variant.origin.name for entry in view.entries}) > 1
    lines: dict[tuple[str, str, str], Line] = {}
    for entry in (entry for group in view.by_method() for entry in group):
        origin, point, known = entry.variant.origin, entry.variant.point, entry.plan.flat
        # A method that lacks one of the other settings has one line, and not a copy for each of its values.
        held = point_text({key: value for key, value in point.items() if key != setting and key in known})
        variant_name = (origin.label or origin.name) if several_variants else ""
        name = ", ".join(filter(None, [entry.method.label, variant_name, held]))
        line = lines.setdefault((entry.method.name, origin.name, held), Line(name, entry.method.name))
        line.entries[value_text(point[setting])] = entry
    return list(lines.values())


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _values(view: View) -> list[Any]:
    """Numbers in ascending order, and anything else in the file's."""
    given = [entry.variant.point[view.output.setting] for entry in view.entries]
    values = list({value_text(value): value for value in given}.values())
    return sorted(values) if all(map(_is_number, values)) else values


def _average(view: View, entry: Entry | None, metric: str) -> Number:
    return replace(average_cell(view.rows(entry, metric)), seeds=())  # this table marks no ties


def _metric_label(metric: str) -> str:
    return f"{METRIC_NAMES[metric]}, Avg" + ("" if metric == "novel_loss" else " (%)")


def grid_table(view: View) -> Table:
    """The figure's points: a row for each line, and a column for each metric and value."""
    lines, texts = _lines(view), [value_text(value) for value in _values(view)]
    columns = [Column("Method")]
    for metric in view.output.metrics:
        groups = (_metric_label(metric), view.output.setting)
        columns += [Column(text, groups, -1 if metric == "novel_loss" else 1) for text in texts]
    rows: list[Row] = []
    for line in lines:
        cells = [_average(view, line.entries.get(text), metric) for metric in view.output.metrics for text in texts]
        rows.append([line.name, *cells])
    checks = [view.guard.marks(list(line.entries.values()), view.protocol) for line in lines]
    seeds = seed_counts([[line.entries.get(text) for text in texts] for line in lines], view.entries)
    return Table(columns, [Block(rows, checks=checks, seeds=seeds)])


def _lay_out_axis(axes: Axes, values: list[Any]) -> list[float]:
    """Returns each value's place on the axis."""
    texts = [value_text(value) for value in values]
    if not all(map(_is_number, values)):
        axes.set_xticks(range(len(values)), texts, rotation=30, horizontalalignment="right")
        return list(range(len(values)))
    if values[0] > 0 and values[-1] / values[0] >= LOG_AXIS_RATIO:
        axes.set_xscale("log")
    if len(values) <= MOST_TICKS:
        axes.set_xticks(values, texts)
        axes.minorticks_off()
    return values


def _draw(axes: Axes, places: list[float], averages: list[Number], line: Line, line_style: str) -> None:
    """A missing run leaves a gap. A point that has a 95% interval shows it as a bar."""
    means = [average.mean if average.values else math.nan for average in averages]
    draw_line(axes, places, means, line.name, line.method, line_style)
    colour = axes.lines[-1].get_color()
    for place, average in zip(places, averages, strict=True):
        if average.interval:
            low, high = average.mean - average.interval, average.mean + average.interval
            axes.vlines(place, low, high, color=colour, linewidth=0.6)


def metric_against_setting(view: View) -> Figure:
    """A panel for each metric. The lines of one method share its colour, and differ in their dashes."""
    lines = [line for line in _lines(view) if any(view.rows(entry) for entry in line.entries.values())]
    values = _values(view)
    figure, all_axes = panels(len(view.output.metrics), 2.2, legend_entries=2 * len(lines))
    for axes, metric in zip(all_axes, view.output.metrics, strict=True):
        places = _lay_out_axis(axes, values)
        for position, line in enumerate(lines):
            earlier = sum(other.method == line.method for other in lines[:position])
            averages = [_average(view, line.entries.get(value_text(value)), metric) for value in values]
            _draw(axes, places, averages, line, LINE_STYLES[earlier % len(LINE_STYLES)])
        axes.set(xlabel=view.output.setting, ylabel=_metric_label(metric))
    add_legend(figure)
    return figure
