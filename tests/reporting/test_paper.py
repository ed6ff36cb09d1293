"""The LaTeX that goes into a paper unedited, its appendix and bibliography, and the report's folder."""

import re
from dataclasses import replace

import pytest

import tex
from ffscil import registry
from ffscil.errors import UserError
from ffscil.reporting import literature
from ffscil.reporting.render import latex
from ffscil.reporting.render.document import Document
from ffscil.reporting.render.page import as_html
from ffscil.reporting.render.table import MARK_MEANINGS, Block, Column, Name, Number, Style, Table
from ffscil.reporting.report import TABLES, build_report
from ffscil.sweeps.experiment import Experiment, Request, experiment_files, load_experiment
from reports import as_reference, fake_records, file_of, keep_drawings, needs_tex, notes_of, plan, request, rows_of

PLUGIN = """
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo("mine", "Mine", bibtex={bibtex!r}, departures=["It skips 50% of the warm_up."])
"""
ENTRY = "@article{me2027,\n author = {A. Me}, title = {Mine}, journal = {J}, year = {2027}}"


def load_plugin(folder, bibtex=ENTRY):
    (folder / "mine.py").write_text(PLUGIN.format(bibtex=bibtex))
    registry.load_plugins([folder / "mine.py"])


def body(text):
    return text[text.index(r"\begin{table") :]


def asking(ours=None, **experiment):
    return Request("mine.toml", Experiment.model_validate(experiment).with_grids_spelt_out(), "laptop", ours=ours)


@pytest.fixture(scope="module")
def every_table(lab, tmp_path_factory):
    """Each shape of table in the built-in experiments, with 11 sessions, two seeds, failed checks and a missing run."""
    fake, folder = fake_records(lab), tmp_path_factory.mktemp("tables")

    def row_of(one):
        if one.method.trainable != "None":
            return [50.0] + [1.0 + one.settings.seed] * 10
        return [99.99 - 9 * at - one.settings.seed for at in range(11)]

    shapes = set()
    for name in experiment_files():
        experiment, outputs = load_experiment(name), []
        for output in experiment.outputs:
            shape = (output.kind, len(output.variants or experiment.variants), output.heading, bool(output.published))
            if output.kind in TABLES and output.kind not in ("upload-bytes", "epsilon") and shape not in shapes:
                shapes.add(shape)
                outputs.append(output)
        if outputs and name != "heterogeneity":  # table3 has its shapes
            experiment = experiment.model_copy(update={"outputs": outputs})
            asked = Request(name, experiment, "laptop", seeds=[0, 1], ours="uopp" if name == "table1" else None)
            build_report(asked, [fake(one, row_of(one)) for one in asked.plans()[:-1]], {}).write(folder / name)
    return [path for path in tex.floats_below(folder) if path.parent.name != "released"]


@needs_tex
@pytest.mark.slow
@pytest.mark.parametrize("layout", tex.LAYOUTS)
def test_every_table_is_legible_and_inside_the_margins(every_table, tmp_path, layout):
    assert tex.compile_tables(every_table, tmp_path, layout) == []


@needs_tex
@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (r"{\tiny 12.5}", "5.0 pt: 12.5"),
        (r"\scalebox{0.65}{12.5}", "pt: 12.5"),
        (r"\hbox to 1pt{wide}", "Overfull"),
        (r"\ref{nothing}", "undefined"),
    ],
)
def test_the_check_of_a_paper_finds_each_fault(tmp_path, source, fault):
    (tmp_path / "t.tex").write_text(source + "\n")
    (problem,) = tex.compile_tables([tmp_path / "t.tex"], tmp_path)
    assert fault in problem


@pytest.fixture
def table_1(fake, tmp_path):
    """A report with every method of Table 1 as reference runs, and a plug-in as ours."""
    load_plugin(tmp_path)
    asked = replace(request(title="Table 1(a): accuracy", by_backbone=True), ours="mine", seeds=[0, 1])

    def build(style=None):
        records = [fake(one, [60 + one.method.order / 9 + one.settings.seed] * 9) for one in asked.plans()]
        return build_report(asked, [one if one.method == "mine" else as_reference(one) for one in records], {}, style)

    return build


def test_table_1_is_one_wide_float_in_a_readers_words(table_1):
    text = body(file_of(table_1(), "t_strict.tex"))
    assert text.count(r"\begin{table*}") == text.count(r"\label{") == text.count(r"\label{tab:t-strict}") == 1
    assert re.search(r"\\caption\{(.*)\}", text)[1] == (
        "Accuracy. CIFAR-100 at reduced scale, 5-shot (each client's own: about 0 images a class); "
        "ResNet-18 and DINOv2-S; strict protocol; "
        "mean of 2 seeds."
    )
    assert re.search(
        r"\\cmidrule\{1-14\}\n\\textbf\{Mine \(ours\)\}\$\^\{d\}\$ \\citep\{me2027\} & .*\n\\bottomrule", text
    )
    assert (
        re.search(r"LGA\$\^\{\w*i\w*\}\$ \\citep\{ffscil-lga\}", text) and "ref]" not in text and "commit" not in text
    )


def test_the_appendix_has_every_note_but_the_advice(table_1):
    document = table_1()
    appendix = " ".join(paragraph.text for section in document.appendix for paragraph in section.paragraphs)
    table = document.items[0].content
    for note in table.notes:
        assert note in table.alerts or note.partition(": ")[2][1:] in appendix or note in appendix, note
    for fact in ("It skips 50% of the warm_up.", "shift=", "clients", "95 of CIFAR-100's"):
        assert fact in appendix
    assert "ffscil sweep" not in appendix and "setup.md" in file_of(document, "t_strict.md")


@needs_tex
def test_paper_tex_shows_every_float_with_its_references(fake, tmp_path):
    load_plugin(tmp_path)
    outputs = [{"name": "t", "kind": "sessions"}, {"name": "f_1", "kind": "curves"}]
    asked = asking("mine", methods=["teen", "mine"], outputs=outputs)
    build_report(asked, [fake(one, [60, 50]) for one in asked.plans()], {}).write(tmp_path)
    assert tex.check_paper(tmp_path / "paper.tex") == []
    text = tex.run(tmp_path, "pdftotext", "paper.pdf", "-").stdout
    assert all(words in text for words in ("Table 4:", "Figure 2:", "A. Me", "Qi-Wei Wang", "Experimental setup"))
    bare = tmp_path / "tabular/t_strict.tex"
    assert r"\begin{table" not in bare.read_text() and tex.compile_tables([bare], tmp_path, "one column") == []


@needs_tex
@pytest.mark.parametrize("columns", [2, 12])
def test_the_notes_take_at_most_three_lines(tmp_path, columns):
    rows = [[Name("a", marks=MARK_MEANINGS)], ["b"], ["c"]]
    for row, values in zip(rows, [(5, 9), (4, 9), (1, 2)], strict=True):
        row += [Number.by_seed(dict(enumerate(values))) for _ in range(columns)]
    table = Table([Column("Method"), *[Column("x", better=1)] * columns], [Block(rows)], key=["Words. " * 5] * 9)
    table = replace(table, name="t", title="T", short_context="Short.", style=Style(second_best=True))
    for marks in ("", "d", "".join(MARK_MEANINGS)):
        rows[0][0] = Name("a", marks=marks)
        text = latex.as_latex(table, "sd").replace(r"\par}}", r"\par\ifnum\prevgraf>3 \toolong\fi}}")
        (tmp_path / f"t{marks}.tex").write_text(text)
    for layout in ("two columns", "one column"):
        assert tex.compile_tables(sorted(tmp_path.glob("t*.tex")), tmp_path, layout) == []


@needs_tex
@pytest.mark.parametrize("rows", [1, 5])
def test_a_table_longer_than_a_page_goes_on_under_its_number(tmp_path, rows):
    blocks = [Block([["row", Number([1.0, 2.0])]] * rows, f"Block {number}") for number in range(30)]
    table = Table([Column("Method"), Column("Avg")], blocks, ["A note of some length. " * 8] * 6, name="t", title="T")
    (tmp_path / "t.tex").write_text(text := latex.as_latex(table, "ci"))
    assert text.count("row &") == 30 * rows and text.count(r"\label") == 1
    assert text.count(r"\addtocounter{table}{-1}") == text.count(r"\begin{table") - 1 > 0
    assert tex.compile_tables([tmp_path / "t.tex"], tmp_path, "two columns") == []


def test_a_wide_table_folds_inside_one_float_and_loses_no_column():
    columns = [Column("Method"), *(Column(name, (f"V{at}",)) for at in range(10) for name in ("Avg", "PD"))]
    text = latex.as_latex(Table(columns, [Block([["A long name", *(Number([10.0 + at]) for at in range(20))]])]))
    assert text.count(r"\begin{table") == 1 and text.count("A long name") == 2
    assert re.findall(r"(\d\d)\.00", text) == [str(10 + at) for at in range(20)]


def test_the_style_changes_what_people_read_and_no_value(fake):
    values = {"teen": (50, 60, 70), "uopp": (70.04, 80.04, 90.04), "fed3r": (10, 10, 10)}
    records = [fake(plan(name, seed), [one] * 2) for name, own in values.items() for seed, one in enumerate(own)]
    document = build_report(replace(request(), methods=list(values)), records, {}, Style(1, "sd", True, False))
    text = body(file_of(document, "t_strict.tex"))
    assert r"\textbf{80.0}$\pm$10.0" in text and r"\underline{60.0}$\pm$10.0" in text and "standard deviation" in text
    assert (
        r"\underline{10.0}" not in text and "cite" not in text and b"ffscil-" not in document.paper_files()["setup.tex"]
    )
    assert "<ins>60.0 ± 10.0</ins>" in file_of(document, "t_strict.md") and "<u>60.0</u>" in as_html(document)
    assert r"60.0}$\pm$24.8" in file_of(document, "t_strict_ci.tex")
    assert [rows_of(document)["UOPP"][key] for key in ("Avg", "Avg sd")] == ["80.04", "10.00"]


def test_the_command_takes_the_style_and_a_study_refuses_it(cli, tmp_path):
    words = ["--profile", "demo", "--results", tmp_path, "--out", tmp_path, "--spread", "sd", "--no-citations"]
    assert cli("report", "costs", "--methods", "teen", *words)[0] == 0
    assert (
        "ffscil-teen" not in (tmp_path / "table5.tex").read_text() and " sd," in (tmp_path / "table5.csv").read_text()
    )
    code, _, said = cli("report", "one-round", *words)
    assert code == 2 and "Only experiments take" in said


@pytest.mark.parametrize("output", [{"kind": "ablation"}, {"kind": "sessions", "compare": True}, {"kind": "summary"}])
def test_a_label_is_kept_whole_as_text_and_a_key_of_its_own_takes_latex(fake, output):
    variants = [
        {"name": "a", "label": r"w/o $\alpha$", "settings": {"method.shift": 0.0}},
        {"name": "b", "label": "w/o beta", "latex_label": r"w/o $\beta$", "settings": {"method.shift": 0.1}},
        {"name": "c", "label": "TEEN (full)"},
    ]
    asked = asking(methods=["teen"], variants=variants, outputs=[{"name": "t"} | output])
    document = build_report(asked, [fake(one, [60, 50]) for one in asked.plans()], {})
    text, values = file_of(document, "t_strict.tex"), file_of(document, "t_strict.csv")
    assert r"\$\textbackslash{}alpha\$" in text and r"w/o $\beta$" in text and "TEEN (full)" in text
    assert "w/o beta" in values and "TEEN (full)" in values


def test_a_setting_that_changed_nothing_is_named(fake):
    asked = asking(methods=["teen", "uopp"], grid={"federation.clients": [20, 50, 100]})
    rows = [(one, 50 if one.method.name == "teen" else one.settings.federation.clients / 2) for one in asked.plans()]
    document = build_report(asked, [fake(one, [value] * 2) for one, value in rows], {})
    assert "Changing federation.clients changed nothing for TEEN:" in file_of(document, "accuracy_strict.md")
    assert "the setting changed nothing" in file_of(document, "accuracy_strict.tex")
    assert notes_of(document).count("changed nothing") == 1


def test_published_and_measured_gaps_are_from_one_method(fake):
    asked = replace(request(kind="published", published=["1a"]), ours="teen", methods=["uopp", "fed-dualp"])
    records = [fake(plan(name), [value] * 2) for name, value in (("uopp", 70), ("fed-dualp", 60), ("teen", 65))]
    rows = rows_of(build_report(asked, records, {}), "t.csv")
    assert [rows["UOPP"][f"{source} Gap"] for source in ("Published", "Measured, strict")] == ["0.00", "0.00"]
    assert [rows[name]["Measured, strict Gap"] for name in ("Fed-DualP", "TEEN")] == ["10.00", "5.00"]


def test_the_costs_have_all_bytes_of_a_run(fake):
    record = fake(plan("teen"), [50, 50])
    record.exchanges = [record.exchanges[0].model_copy(update={"bytes_up": 3 * 10**6, "bytes_down": 10**5})] * 2
    assert rows_of(build_report(request(kind="costs"), [record], {}), "t.csv")["TEEN"]["Traffic (MB)"] == "6.2"


def test_every_built_in_method_data_set_and_backbone_has_an_entry():
    keys = literature.BIBTEX_KEY.findall(literature.bibliography([]))
    cited = [literature.method_citations(entry.info) for entry in registry.built_in_methods().values()]
    cited += [literature.dataset_citations(name) for name in registry.datasets() if name not in ("folder", "sites")]
    cited += [literature.backbone_name(name).cites for name in literature._facts("pretraining")["checkpoints"]]
    assert all(cited) and sorted(keys) == sorted({key for own in cited for key in own})


def test_the_methods_that_keep_raw_images_are_marked():
    for entry in registry.built_in_methods().values():
        assert entry.info.keeps_images == bool(re.search("raw images|training image", entry.info.keeps))


@pytest.mark.parametrize("bibtex", ["Me, 2027", "@article{me, title = {open}", "@article{a\\input b, title = {x}}"])
def test_a_plugins_faulty_entry_is_refused(tmp_path, bibtex):
    load_plugin(tmp_path, bibtex)
    with pytest.raises(UserError, match="bibtex of mine is no whole BibTeX entry"):
        build_report(request(), [], {})


@pytest.fixture
def two_tables(fake, monkeypatch):
    keep_drawings(monkeypatch)
    outputs = [{"name": "main", "kind": "sessions", "show": True}, {"name": "more", "kind": "summary"}]
    return build_report(asking(methods=["teen"], outputs=outputs), [fake(plan("teen"), [50, 50])], {})


def listing(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_top_of_the_folder_has_what_a_paper_needs(two_tables, tmp_path):
    two_tables.write(tmp_path)
    tables = {
        f"{name}.{suffix}"
        for name in ("main_strict", "main_strict_ci", "more_strict")
        for suffix in ("tex", "csv", "md")
    }
    whole = {"index.html", "paper.tex", "setup.tex", "setup.md", "references.bib", "released", "intervals", "tabular"}
    assert {path.name for path in tmp_path.iterdir()} == tables | whole
    assert {"released/more_released_ci.csv", "intervals/more_strict_ci.tex", "tabular/main_strict.tex"} <= set(
        listing(tmp_path)
    )
    first = listing(tmp_path)
    two_tables.write(tmp_path)
    assert listing(tmp_path) == first


@pytest.mark.parametrize("name", ["index.html", "paper.tex", "references.bib", "main_strict.csv", "setup.md"])
def test_a_file_of_the_users_is_never_replaced(two_tables, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"did not write: {name}. Move them"):
        two_tables.write(tmp_path)
    assert listing(tmp_path) == {name: b"mine"}


def test_a_report_with_nothing_to_draw_removes_only_its_own_earlier_figure(fake, tmp_path):
    build_report(request(kind="curves"), [fake(plan("teen"), [50, 50])], {}).write(tmp_path)
    (tmp_path / "t_strict.pdf").write_text("the user's")
    build_report(request(kind="curves"), [], {}).write(tmp_path)
    assert [name for name in listing(tmp_path) if "t_" in name] == ["t_strict.pdf"]


def test_a_folder_of_the_first_release_is_replaced_and_keeps_no_table_in_its_old_place(two_tables, tmp_path):
    names = ["main_strict.tex", "main_released.tex", "more_strict_ci.md"]
    links = "".join(f'<a download="{name}" href="data:,">{name}</a> ' for name in names)
    (tmp_path / "index.html").write_text(f'<link rel="icon" href="data:,">\n<title>ffscil: t</title>{links}')
    for name in [*names, "more_released.tex"]:
        (tmp_path / name).write_text("earlier")
    two_tables.write(tmp_path)
    assert [name for name, content in listing(tmp_path).items() if content == b"earlier"] == ["more_released.tex"]


def test_the_page_has_a_list_of_contents_and_folds_its_notes(two_tables):
    page = as_html(two_tables)
    targets = re.findall(r'href="#([^"]+)"', page)
    assert len(targets) == 5 and all(page.count(f'id="{target}"') == 1 for target in targets)
    assert "pretrained" in page and "pretrained" not in re.sub(r"<details>.*?</details>", "", page, flags=re.S)


def test_a_studys_short_notes_stand_under_its_table_and_long_ones_in_the_appendix():
    document = Document("study", "")
    for name, note in (("short", "A short note."), ("long", "A long note. " * 40)):
        document.add_table(Table([Column("Method")], [Block([["a"]])], [note], name, "T", "Context."))
        assert (
            note.strip() in file_of(document, f"{name}.md")
            and note.strip() in document.paper_files()["setup.tex"].decode()
        )
    assert "A short note." in file_of(document, "short.tex") and "See the appendix." in file_of(document, "long.tex")
