"""What add-ons cost and save: a table, and figures of accuracy against uploaded bytes and against epsilon."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ffscil.reporting.collect import Entry, row_label
from ffscil.reporting.figures import add_legend, draw_line, method_style, panels
from ffscil.reporting.render.table import Block, Column, Number, Row, Table
from ffscil.reporting.tables.accuracy import View, average_cell, session_cells, variant_label
from ffscil.runs.record import Record

MOST_TICKS = 8


def uploaded_bytes(record: Record) -> int:
    return sum(exchange.bytes_up for exchange in record.exchanges)


def _average(view: View, entry: Entry) -> Number:
    return average_cell(view.rows(entry))


def add_ons_table(view: View) -> Table:
    """A block for each method, whose first row is the one that the others are measured from."""

    def row(entry: Entry, first: Entry) -> Row:
        rows = view.rows(entry)
        sessions = session_cells(rows, max(map(len, rows.values()), default=1))
        return [
            variant_label(entry),
            sessions[0],
            sessions[-1],
            _average(view, entry),
            "" if entry is first else _average(view, entry).minus(_average(view, first)),
            Number.by_seed(entry.by_seed(lambda record: uploaded_bytes(record) / 1e6), digits=3),
        ]

    blocks = [
        Block(
            [row(entry, entries[0]) for entry in entries],
            row_label(entries),
            ranked=False,
            checks=view.checks(entries),
            seeds=view.seeds(entries),
        )
        for entries in view.by_method()
    ]
    accuracy = [Column(heading, ("Accuracy (%)",)) for heading in ("First", "Last", "Avg", "Change")]
    note = (
        "First and Last are sessions. Change is Avg minus that of the method's first row, seed by seed. Uploads are "
        "those of all clients in the whole run, as encoded."
    )
    return Table([Column("Add-on"), *accuracy, Column("Uploads (MB)")], blocks, [note])


def _draw(axes: Axes, view: View, points: Sequence[tuple[float, Entry]]) -> None:
    """One method's line. A point that has a 95% interval shows it as a bar."""
    points = sorted(points, key=lambda point: point[0])
    method = points[0][1].method
    places, averages = [place for place, _ in points], [_average(view, entry) for _, entry in points]
    draw_line(axes, places, [average.mean for average in averages], method.label, method.name)
    for place, average in zip(places, averages, strict=True):
        if average.interval:
            low, high = average.mean - average.interval, average.mean + average.interval
            axes.vlines(place, low, high, color=method_style(method.name)["color"], linewidth=0.6)


def _methods_with_runs(view: View) -> list[list[Entry]]:
    return [run for entries in view.by_method() if (run := [entry for entry in entries if view.rows(entry)])]


def accuracy_against_uploads(view: View) -> Figure:
    """Each point is marked with its bits."""
    groups = _methods_with_runs(view)
    figure, (axes,) = panels(1, 2.2, legend_entries=len(groups))
    for entries in groups:
        points = [(fmean(entry.by_seed(uploaded_bytes).values()), entry) for entry in entries]
        _draw(axes, view, points)
        for place, entry in points:
            bits, at = str(entry.plan.settings.upload.bits), (place, _average(view, entry).mean)
            axes.annotate(bits, at, (1.5, 2.5), textcoords="offset points", fontsize=5.5)
    axes.set(xscale="log", xlabel="All uploads of a run (marked: bits per value)", ylabel="Avg (%)")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.minorticks_off()
    add_legend(figure)
    return figure


def accuracy_against_epsilon(view: View) -> Figure:
    """A method's accuracy without privacy is a dotted level."""
    groups = _methods_with_runs(view)
    figure, (axes,) = panels(1, 2.2, legend_entries=len(groups))
    for entries in groups:
        points = [(entry.plan.settings.privacy.epsilon, entry) for entry in entries]
        if private := [(epsilon, entry) for epsilon, entry in points if epsilon]:
            _draw(axes, view, private)
        for entry in (entry for epsilon, entry in points if not epsilon):
            colour, name = method_style(entry.method.name)["color"], "" if private else entry.method.label
            axes.axhline(_average(view, entry).mean, color=colour, linestyle=":", linewidth=0.8, gid=name)
    axes.set(xscale="log", xlabel="Epsilon for each image (dotted: no privacy)", ylabel="Avg (%)")
    epsilons = sorted({entry.plan.settings.privacy.epsilon for entry in view.entries} - {0})
    if len(epsilons) <= MOST_TICKS:
        axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
        axes.minorticks_off()
    add_legend(figure)
    return figure
