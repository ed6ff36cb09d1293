"""Heat maps: of tasks and sessions, of confused classes, and of which client held which class."""

import math
import textwrap
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ffscil.protocol import metrics
from ffscil.protocol.metrics import STRICT
from ffscil.reporting.figures.style import small_panels
from ffscil.reporting.names import variant_headings
from ffscil.reporting.sources.entry import Entry, breakdown_of, records_in, test_images
from ffscil.reporting.view import View

MOST_NAMED_CLASSES = 12  # more are numbered


def _whole_ticks(all_axes: Sequence[Axes]) -> None:
    """Put ticks at whole numbers. Where all panels have one scale, only those at the left and at the foot get any."""
    has_one_scale = len({axes.axis() for axes in all_axes}) == 1
    across = all_axes[0].get_gridspec().ncols  # type: ignore[union-attr]
    for index, axes in enumerate(all_axes):
        for axis, is_outer in ((axes.xaxis, index + across >= len(all_axes)), (axes.yaxis, index % across == 0)):
            axis.set_major_locator(MaxNLocator(3, integer=True))
            axis.set_visible(is_outer or not has_one_scale)


def heatmap(view: View) -> Figure:
    """Show each task's accuracy in each session, with the method's forgetting in the empty corner."""
    entries = view.scored(view.entries)
    figure, all_axes = small_panels([view.panel_title(entry) for entry in entries], "Session", "Task")
    for axes, entry in zip(all_axes, entries, strict=True):
        matrices = [record.task_matrix(view.protocol) for record in entry.records.values()]
        size = len(matrices[0])
        padded = np.mean([[row + [math.nan] * (size - len(row)) for row in matrix] for matrix in matrices], 0)
        image = axes.imshow(padded.T, vmin=0, vmax=100, cmap="cividis", aspect="auto")
        axes.text(0.05, 0.06, f"{fmean(map(metrics.forgetting, matrices)):.1f}", transform=axes.transAxes)
        axes.set_title(axes.get_title() or view.panel_title(entry))
    _whole_ticks(all_axes)
    figure.colorbar(image, ax=all_axes, label="Accuracy (%)", shrink=0.8, aspect=40, pad=0.02)
    return figure


def confusion_shares(entry: Entry) -> tuple[list[str], np.ndarray]:
    """Give the classes, and the percentage of each one's images that got each answer, over all seeds.

    Classes go by name, since seeds may shuffle them.
    """
    names = list(dict.fromkeys(name for record in entry.records.values() for name in record.shape.class_names))
    counts, totals = np.zeros((len(names), len(names))), np.zeros(len(names))
    for record in entry.records.values():
        places, last = [names.index(name) for name in record.shape.class_names], record.sessions[-1]
        counts[places, places] += last.protocols[STRICT].correct
        totals[places] += last.total
        for true, answer, count in last.breakdown.confusions if last.breakdown else ():
            counts[places[true], places[answer]] += count
    return names, 100 * counts / totals[:, None]


def _confused_entries(view: View) -> list[Entry]:
    """A matrix needs room, so beside our method no other is drawn."""
    entries = view.scored(view.entries)
    return list(filter(view.is_ours, entries)) or entries


def confusion_caption(view: View) -> str:
    entries = _confused_entries(view)
    records = records_in(entries)
    wrong = sum(test_images(record) - sum(record.sessions[-1].protocols[STRICT].correct) for record in records)
    kept = sum(count for record in records if (found := breakdown_of(record)) for _, _, count in found.confusions)
    sentences = [f"The method is {view.panel_title(entries[0])}."] if len(entries) == 1 else []
    sentences.append("Lines part the base classes from the novel ones.")
    if kept < wrong:
        sentences.append(f"Only each run's commonest confusions are shown, which are {kept / wrong:.0%} of the errors.")
    return " ".join(sentences)


def confusion_matrix(view: View) -> Figure:
    entries = _confused_entries(view)
    figure, all_axes = small_panels([view.panel_title(entry) for entry in entries], "Predicted class", "True class")
    for axes, entry in zip(all_axes, entries, strict=True):
        names, shares = confusion_shares(entry)
        # The square root keeps a few wrong images visible beside the diagonal.
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none", aspect="auto")
        border = next(iter(entry.records.values())).shape.tasks[0].stop - 0.5
        for draw in (axes.axhline, axes.axvline):
            draw(border, color="0.4", linewidth=0.5)
    _whole_ticks(all_axes)
    if len(entries) == 1 and len(names) <= MOST_NAMED_CLASSES:
        labels = [name if len(name) <= 14 else f"{name[:13]}\N{HORIZONTAL ELLIPSIS}" for name in names]
        axes.set_xticks(range(len(names)), labels, rotation=90)
        axes.set_yticks(range(len(names)), labels)
    figure.colorbar(image, ax=all_axes, label="Share of the true class (%)", shrink=0.8, aspect=40, pad=0.02)
    return figure


def partition_map(view: View) -> Figure:
    """Show the training images of each class that each client held in the rounds that drew it."""
    groups = [(group, records[0]) for group in view.by_variant() if (records := records_in(group))]
    titles = [textwrap.shorten(", ".join(variant_headings(group)), 60) for group, _ in groups]
    figure, all_axes = small_panels(titles, "Class", "Client")
    most = max(count for _, record in groups for held in record.holdings.values() for count in held.values())
    for axes, (_, record) in zip(all_axes, groups, strict=True):
        held = np.full((record.clients, record.shape.class_count), math.nan)
        for client, counts in record.holdings.items():
            held[client, list(counts)] = list(counts.values())
        image = axes.imshow(held, aspect="auto", cmap="cividis", vmin=0, vmax=most, interpolation="nearest")
    _whole_ticks(all_axes)
    bar = figure.colorbar(image, ax=all_axes, label="Training images", shrink=0.8, aspect=30, pad=0.02)
    bar.ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def partition_caption(view: View) -> str:
    seeds = dict.fromkeys(str(records[0].seed) for group in view.by_variant() if (records := records_in(group)))
    return f"Each panel shows one run, of seed {' or '.join(seeds)}."
