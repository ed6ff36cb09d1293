"""Made-up records, and reading the tables that a report makes of them."""

import csv
import io
import shutil
from dataclasses import replace

import pytest
from matplotlib import rc_context
from matplotlib.text import Text

from ffscil import registry
from ffscil.io.paths import with_paths_hashed
from ffscil.protocol.history import Score, Session
from ffscil.reporting.figures import style
from ffscil.reporting.render.document import Document
from ffscil.runs.record import ReferenceRecord
from ffscil.sweeps.experiment import Experiment, Request
from ffscil.tasks import Task

needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
TOTAL = 10_000  # test images per class, so that counts can hold any printed percentage


def file_of(document, name):
    return next(item.files[name] for item in document.items if name in item.files).decode()


def as_reference(record):
    return ReferenceRecord.model_construct(**dict(record))


def backbone_of(plan):
    settings = plan.settings.backbone
    return f"{settings.cnn} at 64 px" if plan.method.backbone == "cnn" else f"{settings.name} at {settings.size} px"


@pytest.fixture
def fake(lab):
    return fake_records(lab)


def fake_records(lab):
    """Give a function that makes up a record of a plan, whose accuracy in each session is given."""
    template = lab.trace("fed-ncm").record

    def record(plan, row, released=None, **changes):
        def session(index):
            figures = {"strict": row, "released": released or row, "task-given": row}
            scores = {
                name: Score(
                    correct=[round(100 * one[index])] * (index + 1), routed=None, novel_loss=1.0 if index else None
                )
                for name, one in figures.items()
            }
            return Session(total=[TOTAL] * (index + 1), protocols=scores, by_batch_size={})

        shape = replace(
            template.shape, class_names=["c"] * len(row), tasks=[Task(at, at, at + 1, 1) for at in range(len(row))]
        )
        own = {
            "method": plan.method.name,
            "label": plan.method.label,
            "profile": plan.profile,
            "dataset": plan.dataset,
            "variant": plan.variant,
            "backbone": backbone_of(plan),
        }
        measured = {
            "settings": with_paths_hashed(plan.flat),
            "sessions": [session(at) for at in range(len(row))],
            "shape": shape,
            "holdings": {0: {0: 3}},
        }
        return template.model_copy(update=own | measured | changes)

    return record


def keep_drawings(monkeypatch):
    """Draw no figure, which is slow. Keep each one's plot, drawing function and view, by its name."""
    kept = {}
    monkeypatch.setattr(Document, "add_plot", lambda _, plot, draw, view: kept.update({plot.name: (plot, draw, view)}))
    return kept


def drawn(drawing):
    _, draw, view = drawing
    with rc_context(style.STYLE):
        figure = draw(view)
        figure.draw_without_rendering()
    return figure


def assert_fits_a_paper(figure, name):
    assert figure.get_figwidth() in (style.COLUMN_WIDTH, style.TEXT_WIDTH) and figure.get_figheight() <= 6.7, name
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= style.FONT_SIZE, name
    panels = [axes for axes in figure.axes if axes.lines or axes.images]
    assert min(axes.bbox.width for axes in panels) >= 0.5 * figure.dpi, name
    assert min(axes.bbox.height for axes in panels) >= (1.5 if len(panels) == 1 else 0.45) * figure.dpi, name
    legends = [*figure.legends, *(axes.get_legend() for axes in figure.axes if axes.get_legend())]
    labels = [text for axes in panels for text in (axes.title, axes.xaxis.label, axes.yaxis.label) if text.get_text()]
    with rc_context(style.STYLE):
        boxes = [artist.get_window_extent().padded(-1) for artist in (*legends, *labels, *figure.texts)]
    for box in boxes:
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), name
        assert box.count_overlaps([*boxes, *(axes.bbox for axes in panels)]) == 1, name  # itself
    assert not any("_" in text.get_text() or "protocol" in text.get_text() for text in (*labels, *figure.texts)), name


def request(**outputs):
    experiment = Experiment.model_validate({"outputs": [{"name": "t", "kind": "sessions"} | outputs]})
    return Request("mine.toml", experiment, "laptop")


def plan(method, seed=0, **overrides):
    asked = replace(request(), overrides=overrides)
    return asked.plan(asked.variants()[0], registry.find_method(method).info, seed)


def rows_of(document, name="t_strict.csv"):
    return {row["Method"]: row for row in csv.DictReader(io.StringIO(file_of(document, name)))}


def notes_of(document):
    return "\n".join(document.items[0].content.notes)


def checks_of(document, name="t_strict.csv"):
    return {method: row["Check"] for method, row in rows_of(document, name).items() if row["Check"]}
