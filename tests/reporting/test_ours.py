"""`--ours`: the last row, Gap, paired differences, and ties."""

import csv
import io
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import tex
from ffscil.errors import UserError
from ffscil.reporting.render.document import Document
from ffscil.reporting.render.page import as_html
from ffscil.reporting.render.table import Block, Column, Number, Table
from ffscil.reporting.report import build_report
from ffscil.reporting.statistics.intervals import holm, seeds_needed
from ffscil.sweeps.experiment import Experiment, Request, load_experiment
from reports import as_reference, file_of, needs_tex, plan, request, rows_of

OURS = [60, 70, 80]
# Gaps of 1, 2, 3; of 9, 10, 11; and of -21, -20, -19. Each has a spread of 1.
RIVALS = {"teen": [59, 68, 77], "uopp": [51, 60, 69], "fed3r": [81, 90, 99]}
RESULT = ("Shared seeds", "Gap", "95% low", "95% high", "p", "Holm p", "Verdict", "Seeds needed")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)


@pytest.fixture
def report(fake):
    """Of Fed-Calib as ours, from each method's accuracy by seed."""

    def build(rivals, ours=OURS, **output):
        records = []
        for name, figures in (rivals | {"fed-calib": ours}).items():
            by_seed = figures if isinstance(figures, dict) else dict(enumerate(figures))
            records += [fake(plan(name, seed), [figure] * 2) for seed, figure in by_seed.items()]
        return build_report(replace(request(**output), methods=list(rivals), ours="fed-calib"), records, {})

    return build


def results(document):
    return {name: [row[key] for key in RESULT] for name, row in rows_of(document, "t_paired_strict.csv").items()}


def test_paired_differences_by_hand(report):
    """With 2 degrees of freedom, p = 1 - t / sqrt(t^2 + 2), and the interval is 4.303 / sqrt(3) = 2.48 to each side."""
    document = report(RIVALS)
    rows = results(document)
    assert rows["Fed3R"] == ["3", "-20.00", "-22.48", "-17.52", "0.0008", "0.0025", "rival better", ""]  # p x 3
    assert rows["UOPP"] == ["3", "10.00", "7.52", "12.48", "0.0033", "0.0066", "ours better", ""]  # p x 2
    assert rows["TEEN"] == ["3", "2.00", "-0.48", "4.48", "0.0742", "0.0742", "undecided", "about 6"]
    assert [row["Gap"] for row in rows_of(document).values()] == ["-20.00", "2.00", "10.00", "0.00"]
    for text in (file_of(document, "t_paired_strict.md"), file_of(document, "t_paired_strict.tex"), as_html(document)):
        assert "0.0066" in text and "Holm p is corrected" in text and "Gap: Avg of Fed-Calib minus" in text
    for text in (document.paper_files()["setup.tex"].decode(), as_html(document)):
        assert "rivals tested (3)" in text and "Ours is Fed-Calib." in text


def test_the_correction_can_take_a_verdict_away(report):
    """Gaps of 2, 3 and 4 give t^2 = 27, and p = 0.0351."""
    alone, together = (
        results(report(dict.fromkeys(names, (58, 67, 76))))["TEEN"] for names in (["teen"], ["teen", "uopp"])
    )
    assert alone[4:7] == ["0.0351", "0.0351", "ours better"] and together[4:7] == ["0.0351", "0.0702", "undecided"]


def test_holm_by_hand_and_against_its_stepwise_rule():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.9, 0.8]) == [1, 1] and holm([]) == []
    draw = random.Random(0)
    for _ in range(200):
        values = sorted(draw.random() ** 4 for _ in range(draw.randint(1, 8)))
        passed = [p < 0.05 / (len(values) - rank) for rank, p in enumerate(values)]
        assert [p < 0.05 for p in holm(values)] == [all(passed[: rank + 1]) for rank in range(len(values))]


@pytest.mark.parametrize(("effect", "seeds"), [(0.5, 34), (0.8, 15), (1, 10), (-1, 10), (0.2, None), (0, None)])
def test_seeds_needed_are_the_textbook_sample_sizes(effect, seeds):
    assert seeds_needed([effect - 1, effect, effect + 1], 1) == seeds


def test_seeds_needed_give_the_promised_power_among_rivals():
    def power(seeds):
        samples = np.random.default_rng(0).normal(2, 1, (4000, seeds))
        return np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05 / 3)

    needed = seeds_needed([1, 2, 3], 3)
    assert power(needed - 1) < 0.8 < power(needed)


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        ([55], ["1", "5.00", "too few seeds", "3 or more"]),
        ({2: 75, 7: 1, 8: 2}, ["1", "5.00", "too few seeds", "3 or more"]),
        ({7: 1, 8: 2}, ["0", "-", "too few seeds", "3 or more"]),
        ([55, 65, 75], ["3", "5.00", "no spread", ""]),
        ([59.9, 69.9, 79.9], ["3", "0.10", "no spread", ""]),  # the gaps differ in their last bits
        (OURS, ["3", "0.00", "equal", ""]),
        ([], ["0", "-", "not run", ""]),
    ],
)
def test_what_cannot_be_tested_says_why_and_is_no_rival_to_correct_for(report, rival, expected):
    document = report({"teen": rival, "uopp": RIVALS["uopp"]})
    rows = results(document)
    assert rows["TEEN"] == [*expected[:2], "-", "-", "-", "-", *expected[2:]] and rows["UOPP"][5] == "0.0033"
    text = file_of(document, "t_paired_strict_ci.md") + document.paper_files()["setup.md"].decode()
    assert not re.search(r"\b(nan|inf)\b", text) and (not rival or f" {expected[2]}: " in text)


def test_ours_without_a_run_is_said_to_be_missing(report):
    document = report(RIVALS, ours=[])
    assert results(document)["TEEN"][6] == "ours not run" and list(rows_of(document))[-1] == "Fed-Calib"
    assert "fed-calib, which has no run" in file_of(document, "t_strict.md")


def test_the_paired_kind_needs_no_flag_and_takes_a_lower_loss_as_better(fake):
    def run(name, seed, loss):
        record = fake(plan(name, seed), [50, 50])
        for score in record.sessions[1].protocols:
            scores = record.sessions[1].protocols
            scores[score] = scores[score].model_copy(update={"novel_loss": loss})
        return record

    records = [run("uopp", seed, 1.0) for seed in range(3)] + [run("teen", seed, 10.0 + seed) for seed in range(3)]
    asked = replace(request(kind="paired", metrics=["accuracy", "novel_loss"]), methods=["uopp", "teen"])
    rows = csv.DictReader(io.StringIO(file_of(build_report(asked, records, {}), "t_strict.csv")))
    assert [(row["Method"], row["Gap"], row["Verdict"]) for row in rows] == [
        ("TEEN", "0.00", "equal"),
        ("UOPP", "-", "ours"),
        ("TEEN", "-10.00", "ours better"),
        ("UOPP", "-", "ours"),
    ]


def test_a_tie_is_marked_and_explained_in_every_format_that_has_bold(report):
    document = report({"teen": RIVALS["teen"], "uopp": RIVALS["uopp"]})
    markdown, latex, page = file_of(document, "t_strict.md"), file_of(document, "t_strict.tex"), as_html(document)
    assert "**70.00**" in markdown and "68.00†" in markdown and "60.00†" not in markdown and "† marks a tie" in markdown
    assert r"68.00\rlap{$^\dagger$}" in latex and r"\textbf{68" not in latex and r"$\dagger$: tied with" in latex
    assert "68.00<sup>†</sup>" in page and "† marks a tie" in page
    assert "†" not in file_of(document, "t_strict.csv")


@pytest.mark.parametrize("better", [1, -1])
@pytest.mark.parametrize(
    ("other", "is_tie"),
    [
        ({0: 59, 1: 68, 2: 77}, True),
        ({2: 76, 1: 67, 0: 58}, False),  # the rows' own intervals overlap, but not that of their difference
        ({0: 59, 1: 69, 2: 79}, False),
        ({0: 59.9}, False),
        ({0: 60, 1: 70}, True),  # behind only because it lacks the easy seed
        ({5: 59, 6: 68, 7: 77}, False),
    ],
)
def test_ties_are_judged_on_shared_seeds_in_either_direction(better, other, is_tie):
    best, second = (
        Number.by_seed({seed: better * value for seed, value in values.items()})
        for values in (dict(enumerate(OURS)), other)
    )
    table = Table([Column("Figure", better=better)], [Block([[best], [second]])])
    assert (best.best, best.tied, second.best, second.tied) == (True, False, False, is_tie)
    assert ("One seed" in table.legend[0]) == (len(other) == 1)


@pytest.mark.parametrize(
    ("name", "ours", "label"),
    [
        ("table1", "fed-s3c", "Fed-S3C"),  # on the backbone whose group is usually first
        ("table1b", "fed-ncm", "Fed-NCM"),
        ("costs", "fed-dualp", "Fed-DualP"),
        ("standalone", "fed3r", "Fed3R"),  # not among the file's methods
        ("calib-ablation", "fed-calib", "Fed-Calib"),
    ],
)
def test_ours_is_the_last_row_of_every_table_and_has_no_gap(fake, name, ours, label):
    methods = ["uopp", "teen", "lga"] if name.startswith("table") else []
    asked = Request(name, load_experiment(name), "laptop", methods=methods, seeds=[0], ours=ours)
    records = [fake(one, [one.method.order % 90 + 1] * 2) for one in asked.including_ours().plans()]
    for item in build_report(asked, records, {}).items:
        table = item.content
        if table.name == "classes_strict":  # here the methods are the columns
            assert table.columns[-1].heading == label
            continue
        assert table.rows[-1][0] == label, table.name
        if table.name.startswith(("published", "tableA6_strict", "tableA6_released")):  # their Gaps are from UOPP
            continue
        gaps = [cell for column, cell in zip(table.columns, table.rows[-1], strict=True) if column.heading == "Gap"]
        assert not gaps or gaps[-1].text == ("-" if "paired" in table.name else "0.00"), table.name


def test_ours_joins_a_sweeps_methods_or_is_refused():
    def methods(name, **asked):
        plans = Request(name, load_experiment(name), "laptop", seeds=[0], **asked).including_ours().plans()
        return {one.method.name for one in plans}

    assert methods("table1", methods=["teen"], ours="Fed-Calib") == {"teen", "fed-calib"}
    assert methods("standalone", ours="fed3r") == {*load_experiment("standalone").methods, "fed3r"}
    with pytest.raises(UserError, match=r"--ours teen has no row in the experiment ablation.*fed-ncm, uopp"):
        methods("ablation", ours="teen")


def test_a_paired_table_is_made_once_and_takes_no_other_outputs_name():
    def names(*outputs):
        experiment = Experiment.model_validate({"methods": ["teen"], "outputs": list(outputs)})
        items = build_report(Request("mine.toml", experiment, "laptop", ours="uopp"), [], {}).items
        return [item.content.name.removesuffix("_strict") for item in items if item.content.protocol == "strict"]

    sessions = {"name": "t", "kind": "sessions"}
    assert names(sessions, {"name": "p", "kind": "paired"}) == ["t", "p"]
    assert names(sessions, {"name": "T_paired", "kind": "summary"}) == ["t", "t_paired_", "T_paired"]


@needs_tex
def test_paired_tables_and_ties_compile(report, tmp_path):
    document = report(RIVALS | {"fed3r": [10, 20, 30.01], "lga": [5], "pilora": [55, 65, 75]}, by_backbone=True)
    document.write(tmp_path)
    assert "$<$0.0001" in file_of(document, "t_paired_strict.tex")
    assert tex.compile_tables(sorted(tmp_path.glob("*strict*.tex")), tmp_path) == []


def test_from_the_command(cli, tmp_path):
    words = ["--profile", "demo", "--results", tmp_path / "none", "--out", tmp_path, "--ours"]
    code, printed, _ = cli("report", "table1", "--methods", "uopp", *words, "TEEN")
    assert code == 0 and "TEEN against each baseline" in printed
    assert list(csv.DictReader((tmp_path / "table1a_strict.csv").open()))[-1]["Method"] == "TEEN"
    code, _, error = cli("report", "ablation", *words, "teen")
    assert code == 2 and "--ours teen has no row" in error


@pytest.mark.parametrize("kind", ["summary", "times"])
def test_a_row_is_marked_if_any_of_its_variants_has_reference_runs(fake, kind):
    variants = [{"name": f"{shots}-shot", "settings": {"shots": shots}} for shots in (2, 5)]  # it has only the second
    content = {"methods": ["teen"], "floor": [], "variants": variants, "outputs": [{"name": "t", "kind": kind}]}
    asked = Request("mine.toml", Experiment.model_validate(content), "laptop")
    assert (
        build_report(asked, [as_reference(fake(plan("teen"), [50, 50]))], {}).items[0].content.rows[0][0]
        == "TEEN [ref]"
    )
