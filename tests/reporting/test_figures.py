"""Figures that go into a paper unedited."""

import math
from dataclasses import replace

import numpy as np
import pytest
from matplotlib import rc_context

from ffscil import registry
from ffscil.protocol.history import Breakdown
from ffscil.reporting.figures import curves, style
from ffscil.reporting.render.document import Document
from ffscil.reporting.report import FIGURES, build_report
from ffscil.sweeps.experiment import Experiment, Request, experiment_files, load_experiment
from reports import assert_fits_a_paper, drawn, keep_drawings, plan, request

WITH_FIGURES = [name for name in experiment_files() if any(o.kind in FIGURES for o in load_experiment(name).outputs)]
PLUGIN = """
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo("mine", "My long-named method", trainable="Adapter")

class Other(FedNCM):
    info = MethodInfo("other", "Another plug-in", trainable="Adapter")
"""


@pytest.fixture
def drawings(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    registry.load_plugins([tmp_path / "mine.py"])
    monkeypatch.setattr(Document, "add_table", lambda *_: None)
    return keep_drawings(monkeypatch)


def with_losses(record, *losses):
    """Each of the losses is one exchange's task, round and terms."""
    first = record.exchanges[0]
    exchanges = [first.model_copy(update={"task": task, "round": at, "losses": terms}) for task, at, terms in losses]
    return record.model_copy(update={"exchanges": exchanges})


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 17, 30])
@pytest.mark.parametrize("name", WITH_FIGURES)
def test_no_legend_covers_data_and_no_panel_is_squeezed(fake, drawings, name, count):
    experiment = load_experiment(name)
    outputs = [output for output in experiment.outputs if output.kind in FIGURES]
    shown = {name for output in outputs for name in output.variants or [one.name for one in experiment.variants]}
    variants = [variant for variant in experiment.variants if variant.name in shown]
    methods = ["uopp", "mine", *(name for name in registry.built_in_methods() if name != "uopp"), "other"][:count]
    experiment = experiment.model_copy(update={"outputs": outputs, "variants": variants})
    asked = Request(
        name, experiment, "laptop", methods=methods, seeds=[0], ours="uopp" if name == "ablation" else "mine"
    )
    records = []
    for number, one in enumerate(asked.plans()):
        record = with_losses(fake(one, [90 - number % 50 - 2 * at for at in range(9)]), (0, 0, {"total": 12.5}))
        record.exchanges[0].bytes_up = 10 ** (4 + number % 6)
        record.sessions[-1].breakdown = Breakdown(confusions=[(0, 1, 5)])
        records.append(record)
    build_report(asked, records, {})
    names = [name for name in drawings if not name.endswith("_released")]
    assert len(names) == len(outputs) or (name, count) == ("add-ons", 2)  # privacy is for other methods
    for name in names:
        assert_fits_a_paper(drawn(drawings[name]), name)


def table_1(fake, **more):
    asked = Request("table1", load_experiment("table1"), "laptop", **more)
    build_report(asked, [fake(one, [60, 50]) for one in asked.plans()], {})
    return {one.method.label for one in asked.plans()}


def test_many_curves_are_split_by_family_on_one_scale(fake, drawings):
    labels = table_1(fake)
    panels = [axes for axes in drawn(drawings["figure4_strict"]).axes if axes.lines]
    assert [axes.get_title() for axes in panels] == ["CNN", "Prompts", "LoRA", "Frozen ViT", "Other ViT"]
    assert max(len(axes.lines) for axes in panels) <= curves.MOST_CURVES
    assert {line.get_gid() for axes in panels for line in axes.lines} == labels
    assert all(axes.get_shared_y_axes().joined(axes, panels[0]) for axes in panels)


def test_ours_is_the_strongest_line_in_every_panel_and_has_no_panel_of_its_own(fake, drawings):
    table_1(fake, ours="mine", methods=[*registry.usual_method_names()[:17], "mine"])
    panels = [axes for axes in drawn(drawings["figure4_strict"]).axes if axes.lines]
    for axes in panels:
        ours, *others = sorted(axes.lines, key=lambda line: -line.get_linewidth())
        assert (ours.get_gid(), ours.get_color()) == ("My long-named method (ours)", "black") and others
        assert all(ours.get_linewidth() > 2 * one.get_linewidth() and ours.zorder > one.zorder for one in others)


def test_a_legend_too_long_for_a_column_widens_its_figure():
    with rc_context(style.STYLE):
        figure, (axes,) = style.panels(1, 2.1)
        for number in range(40):
            style.draw_line(
                axes, [0, 1], [0, number], f"A method with a setting, {number}", style.numbered_style(number)
            )
        style.add_legend(figure)
        figure.draw_without_rendering()
    assert figure.get_figwidth() == style.TEXT_WIDTH and len(figure.legends) == 1
    assert_fits_a_paper(figure, "long legend")


def test_each_method_has_its_own_colour_and_marker():
    styles = [style.method_style(name) for name in registry.built_in_methods()]
    assert len({one["color"] for one in styles}) == len({one["marker"] for one in styles}) == len(styles)


def test_a_band_reaches_one_standard_deviation_and_the_caption_says_so(fake, drawings):
    records = [fake(plan("teen", seed), [value, 40]) for seed, value in enumerate((50, 60, 70))]
    build_report(request(kind="curves"), records, {})
    (axes,) = drawn(drawings["t_strict"]).axes
    assert {tuple(corner) for corner in axes.collections[0].get_paths()[0].vertices} == {(0, 50), (0, 70), (1, 40)}
    assert "one standard deviation" in drawings["t_strict"][0].short_context


def test_the_variants_of_an_ablation_differ_in_grey_too(fake, drawings):
    variants = [{"name": str(shift), "settings": {"method.shift": shift / 10}} for shift in range(6)]
    outputs = [{"name": "t", "kind": "curves", "compare": True}]
    experiment = Experiment.model_validate({"methods": ["teen"], "variants": variants, "outputs": outputs})
    asked = Request("mine.toml", experiment, "laptop", ours="teen")
    build_report(asked, [fake(one, [60, 50]) for one in asked.plans()], {})
    (axes,) = drawn(drawings["t_strict"]).axes
    assert len({line.get_marker() for line in axes.lines}) == 6
    assert [line.get_gid() for line in axes.lines if line.get_color() == "black"] == ["5 (ours)"]


def test_the_loss_of_each_round_is_drawn_for_the_methods_that_train(fake, drawings):
    losses = [(0, 0, {"a": 1.0, "total": 4.0}), (0, 0, {}), (2, 0, {"a": 1.0, "b": 0.5})]
    records = [with_losses(fake(plan("mine"), [9, 9, 9]), *losses), fake(plan("fed-ncm"), [9, 9, 9])]
    build_report(replace(request(kind="loss"), methods=["mine", "fed-ncm"]), records, {})
    (axes,) = drawn(drawings["t"]).axes
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), [[1, 4.0], [2, math.nan], [3, 1.5]])
    assert "My long-named method" in drawings["t"][0].short_context
