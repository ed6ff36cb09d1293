"""A report's tables and figures, and writing them to a folder."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from ffscil.errors import UserError
from ffscil.io.files import require_writable, write_atomic
from ffscil.reporting.figures import STYLE
from ffscil.reporting.render.formats import as_csv, as_markdown
from ffscil.reporting.render.latex import as_latex
from ffscil.reporting.render.page import as_html
from ffscil.reporting.render.table import Table

TABLE_FORMATS = {"tex": as_latex, "csv": as_csv, "md": as_markdown}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    context: str
    protocol: str | None
    scale: str  # the data and the profile


@dataclass(frozen=True)
class Item:
    content: Table | Plot
    files: dict[str, bytes]


@dataclass(frozen=True)
class Sheet:
    """The user's own images and their paths. It is no `Item`, so that it never goes to wandb."""

    caption: str
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class Document:
    title: str
    about: str
    items: list[Item] = field(default_factory=list)
    headline: list[Table] = field(default_factory=list)  # for the terminal
    empty: list[str] = field(default_factory=list)  # the names of outputs that have no run to show
    sheet: Sheet | None = None
    stale: list[str] = field(default_factory=list)  # files that this report would write if its runs allowed

    def add_table(self, table: Table, show: bool = False) -> None:
        readable, files = table.for_readers(), {}
        for intervals, name in ((False, table.name), (True, f"{table.name}_ci")):
            for suffix, render in TABLE_FORMATS.items():
                files[f"{name}.{suffix}"] = render(table if suffix == "csv" else readable, intervals).encode()
        self.items.append(Item(readable, files))
        if show:
            self.headline.append(readable)

    def drop_table(self, name: str) -> None:
        self.stale += [f"{name}{ending}.{suffix}" for ending in ("", "_ci") for suffix in TABLE_FORMATS]

    def add_plot(self, plot: Plot, draw: Callable[[Any], Figure], source: Any) -> None:
        files = {}
        with rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure = draw(source)
            # On the figure itself, since it may be pasted without its caption.
            figure.suptitle(
                ", ".join(filter(None, [plot.protocol and f"{plot.protocol} protocol", plot.scale])),
                color="0.35",
                wrap=True,
            )
            for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
                figure.savefig(content := io.BytesIO(), format=suffix, dpi=220, metadata=metadata)
                figure.set_layout_engine("none")  # laid out once, for both files
                files[f"{plot.name}.{suffix}"] = content.getvalue()
        self.items.append(Item(plot, files))

    def write(self, folder: Path) -> None:
        require_writable(folder, "--out")
        try:
            # An earlier report's file, of other data or settings, must not pass for this one's.
            for name in (*self.stale, *(f"{name}.{suffix}" for name, suffix in product(self.empty, ("pdf", "png")))):
                (folder / name).unlink(missing_ok=True)
            for name, content in (file for item in self.items for file in item.files.items()):
                write_atomic(folder / name, content)
            for name, content in self.sheet.files.items() if self.sheet else ():
                write_atomic(folder / name, content)
            write_atomic(folder / "index.html", as_html(self))
        except OSError as error:
            raise UserError(
                f"Cannot write the report to {folder}: {error.strerror}. Free some space, or change --out."
            ) from error
