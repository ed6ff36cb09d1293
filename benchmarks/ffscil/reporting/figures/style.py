"""The sizes, lines and legends of all figures. A method has one colour, marker and dash in all of them."""

import math
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ffscil.registry import built_in_methods

COLUMN_WIDTH, TEXT_WIDTH = 3.15, 5.5  # inches: a column of a two-column paper, and the line of a one-column one
TALLEST = 6.5  # inches; with its caption, that fills a page
FONT_SIZE = 8.2  # it is still 7 pt where a figure shrinks to the 4.8 inches of LaTeX's `article`
STYLE: Any = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # both come with matplotlib, and the first looks like Times
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE,
    "axes.titlepad": 3,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.titlesize": FONT_SIZE,
    "figure.labelsize": FONT_SIZE,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.025,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.labelspacing": 0.25,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1,
    "pdf.fonttype": 42,  # embedded as TrueType, since publishers refuse Type 3
    "text.parse_math": False,  # names stay text
    **{f"{axis}tick.major.{key}": 2 for axis in "xy" for key in ("size", "pad")},
}
# Okabe and Ito's palette, Paul Tol's muted one, and further hues. Black is kept for the author's method.
COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288",
    "#999933", "#882255", "#777777", "#44AA99", "#AA4499", "#B8860B", "#CC6677", "#117733",
    "#663300", "#EE3377", "#4477AA", "#A0522D", "#CC3311", "#004488", "#EE8866", "#66AA00",
    "#7B68EE", "#999999", "#006666", "#BB5566", "#997700", "#5F9EA0", "#8B008B", "#556B2F", "#DA70D6", "#1E90FF",
)  # fmt: skip
# A triple gives the number of corners, the form (0 for a polygon, 1 for a star, 2 for an asterisk) and an angle.
MARKERS: tuple[Any, ...] = (
    *"v^<>spDhPX*do8H", (4, 1, 0), (6, 1, 0), (3, 1, 0), (3, 1, 180), (4, 1, 45), (5, 0, 180), (5, 1, 180),
    (8, 1, 0), (5, 2, 0), (6, 2, 0), (8, 2, 0), (3, 0, 15), (4, 0, 22), (3, 1, 90), (3, 0, 45), (7, 1, 0), (4, 2, 0),
    (3, 2, 0),
)  # fmt: skip
# Markers and dashes differ too, so that a figure can be read in grey.
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2.5, 2.5)))
OURS = {"color": "black", "marker": "o", "linestyle": "-", "linewidth": 1.9, "markersize": 3.8, "zorder": 3}
LEGEND_LETTERS = 44  # in a line of a legend's label

LineStyle = dict[str, Any]


def numbered_style(number: int) -> LineStyle:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": MARKERS[number % len(MARKERS)],
        "linestyle": DASHES[number % len(DASHES)],
        "linewidth": 0.9,
        "markersize": 3.0,
    }


def method_style(name: str, is_ours: bool = False) -> LineStyle:
    if is_ours:
        return dict(OURS)
    methods = built_in_methods()
    known = sorted(methods, key=lambda name: methods[name].info.on_request)  # so that a new method restyles no Table 1
    if name in known:
        return numbered_style(known.index(name))
    code = zlib.crc32(name.encode())
    return numbered_style(code) | {"marker": "1234+x"[code // len(COLOURS) % 6], "markersize": 4.5}


def draw_line(axes: Axes, x: Sequence[float], y: Sequence[float], name: str, style: LineStyle) -> None:
    """Draw a line that the legend calls by this name."""
    axes.plot(x, y, gid=name, **style)
    axes.grid(True)


def panels(count: int, height: float = 1.9, most_across: int = 3, legend_entries: int = 0) -> tuple[Figure, list[Axes]]:
    """Make a figure of a column's width for one panel, or a page's for more, with room for a legend of its own."""
    across = min(count, most_across)
    down = math.ceil(count / across)
    legend = 0.15 * math.ceil(legend_entries / (3 if count == 1 else 5))
    figure = Figure(figsize=(COLUMN_WIDTH if count == 1 else TEXT_WIDTH, down * height + legend))
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def small_panels(titles: Sequence[str], x_name: str, y_name: str) -> tuple[Figure, list[Axes]]:
    """Make a titled panel for each of many methods, under one name for each axis."""
    count = len(titles)
    across = min(count, 3 if count <= 6 else 4 if count <= 12 else 5)
    height = 2.4 if count == 1 else min(1.15 * TEXT_WIDTH / across, 2.0, TALLEST / math.ceil(count / across))
    figure, all_axes = panels(count, height, across)
    for axes, title in zip(all_axes, titles, strict=True):
        if count > 1:
            axes.set_title(textwrap.fill(title, 76 // across))
    if count == 1:
        all_axes[0].set(xlabel=x_name, ylabel=y_name)
    else:
        figure.supxlabel(x_name)
        figure.supylabel(y_name)
        figure.set_layout_engine("constrained", rect=(0, 0, 0.98, 1))  # a title may be wider than its panel
    return figure, all_axes


def named_lines(all_axes: Sequence[Axes]) -> Mapping[str, Line2D]:
    """Find one line of each name for a legend, with our method's last."""
    lines = {str(line.get_gid()): line for axes in all_axes for line in axes.lines if line.get_gid()}
    return dict(sorted(lines.items(), key=lambda item: item[1].get_linewidth() == OURS["linewidth"]))


def add_legend(figure: Figure) -> float:
    """Put a legend below the panels, in as many columns as fit. The figure grows by its inches, which are returned."""
    lines = named_lines(figure.axes)
    if not lines:
        return 0
    labels = [textwrap.fill(name, LEGEND_LETTERS) for name in lines]
    for across in range(min(len(lines), int(figure.get_figwidth() / 0.8)), 0, -1):
        legend = figure.legend(lines.values(), labels, loc="outside lower center", ncols=across, borderpad=0)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        if width <= figure.get_figwidth() - 0.1 or across == 1:
            break
        legend.remove()
    if figure.get_figwidth() < TEXT_WIDTH and figure.get_figheight() + height > TALLEST:
        legend.remove()
        figure.set_figwidth(TEXT_WIDTH)
        return add_legend(figure)
    figure.set_figheight(figure.get_figheight() + height)
    return height
