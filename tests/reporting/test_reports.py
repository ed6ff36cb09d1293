import csv
import html
import io
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

import tex
import toy
from ffscil import registry
from ffscil.protocol import metrics
from ffscil.reporting.audit import build_audit
from ffscil.reporting.render import formats, latex
from ffscil.reporting.render.document import Document
from ffscil.reporting.render.table import Block, Column, Number, Table
from ffscil.reporting.report import build_report
from ffscil.reporting.tables.published import published_rows
from ffscil.sweeps.experiment import Experiment, Request, experiment_files, load_experiment
from reports import needs_tex, notes_of, plan, request, rows_of


def test_table_1a_from_its_printed_rows(fake):
    names = {entry.info.label: name for name, entry in registry.built_in_methods().items()}
    printed = [row for row in published_rows() if row.table == "1a"]
    rows = rows_of(build_report(request(), [fake(plan(names[row.method]), row.sessions) for row in printed], {}))
    assert [name for name in rows if rows[name]["Avg"] != "-"] == [row.method for row in printed]
    assert list(rows["UOPP"])[:14] == ["Method", "Trainable", *"012345678", "Avg", "PD", "Gap"]
    for row in printed:
        ours = [float(rows[row.method][column]) for column in (*"012345678", "Avg", "PD", "Gap")]
        assert ours == pytest.approx([*row.sessions, row.avg, row.pd, row.gap], abs=0.0101)


@pytest.mark.parametrize("decays", [False, True])
def test_a_remedy_is_named_where_it_is_on(fake, decays):
    changes = {"method.decay_over_rounds": decays}
    report = build_report(replace(request(), overrides=changes), [fake(plan("fed-codap", **changes), [70, 60])], {})
    assert ("Fed-CODAP: its rate falls along a cosine" in notes_of(report)) == decays


@pytest.mark.parametrize("profile", ["laptop", "desk"])
def test_a_method_is_named_under_the_tables_of_the_profile_that_it_is_untuned_in(fake, monkeypatch, profile):
    entry = registry.built_in_methods()["teen"]
    untuned = replace(entry, info=replace(entry.info, untuned_in=[profile]))
    monkeypatch.setitem(registry.built_in_methods(), "teen", untuned)
    notes = notes_of(build_report(request(), [fake(plan(name), [70, 60]) for name in ("teen", "fed3r")], {}))
    assert ("the others' trials: TEEN." in notes) == (profile == "laptop")


def test_every_published_row_gives_its_printed_figures_but_for_the_known_slips():
    def reference(row, shots):
        return next(
            r
            for r in published_rows()
            if (r.table, r.dataset, r.shots, r.method) == (row.table, row.dataset, shots, "UOPP")
        ).sessions

    five_shot_gaps = 0
    for row in published_rows():
        rounding = 0.06 if row.table in ("A10", "A14") else 0.021  # these two round to one decimal on the way
        averaged = slice(9) if row.table == "A6" else slice(None)
        assert metrics.average(row.sessions[averaged]) == pytest.approx(row.avg, abs=rounding), row
        assert metrics.performance_drop(row.sessions[:8] if row.table == "A12" else row.sessions) == pytest.approx(
            row.pd, abs=rounding
        ), row
        if metrics.gap(reference(row, row.shots)[averaged], row.sessions[averaged]) != pytest.approx(
            row.gap, abs=rounding
        ):
            assert row.table == "A10" and metrics.gap(reference(row, 5), row.sessions) == pytest.approx(
                row.gap, abs=rounding
            ), row
            five_shot_gaps += 1
    assert five_shot_gaps == 5


def test_intervals_by_hand_and_a_paired_gap(fake):
    records = [
        fake(plan(name, seed), [figure + shift] * 2)
        for name, shift in (("uopp", 5), ("fed-ncm", 0))
        for seed, figure in enumerate((50, 60, 70))
    ]
    document = build_report(request(), records, {})
    row = rows_of(document, "t_strict_ci.csv")["Fed-NCM"]
    assert [row[name] for name in ("Avg", "Avg ci95", "Gap", "Gap ci95")] == [
        "60.00",
        "24.84",
        "5.00",
        "0.00",
    ]  # 4.303 x 10 / sqrt(3)
    assert re.search(
        "profile laptop; backbones: facebook/dinov2-small at 112 px; strict protocol; 3 seeds", row["Setting"]
    )
    assert (
        rb"\textbf{65.00}" in document.items[0].files["t_strict.tex"]
        and b"**65.00**" in document.items[0].files["t_strict.md"]
    )


def test_other_splits_profiles_presets_versions_and_data_are_never_mixed_in(fake):
    wanted = fake(plan("uopp"), [50, 50], finished="2")
    others = [
        fake(plan("uopp", 1, **{"split.ways": 4}), [1, 1]),
        fake(plan("uopp", 2), [1, 1], profile="demo"),
        fake(plan("uopp", 3, **{"method.base_rate": 9.0}), [1, 1], variant={}),
        fake(plan("uopp", 4), [1, 1], method_version=0),
        fake(plan("uopp", 5), [1, 1], data_fingerprint="other", finished="1"),
    ]
    document = build_report(request(), [wanted, *others], {})
    assert rows_of(document)["UOPP"]["Avg"] == "50.00" and "another copy" in " ".join(document.items[0].content.notes)
    assert rows_of(build_report(request(), [wanted, *others], {"cifar100": "other"}))["UOPP"]["Avg"] == "1.00"


def test_measured_and_published_figures_stand_apart(fake):
    document = build_report(request(kind="published", published=["1a"]), [fake(plan("uopp"), [50, 40], [70, 60])], {})
    row = rows_of(document, "t.csv")["UOPP"]
    assert [row[f"{source} Avg"] for source in ("Published", "Measured, released", "Measured, strict")] == [
        "90.01",
        "65.00",
        "45.00",
    ]
    assert any("not comparable" in note for note in document.items[0].content.notes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"backbone.name": "timm/vit_base_patch16_224.augreg_in21k"},
        {"backbone.size": 128},
        {"split.base_images": 100},
        {"split.test_images": 20},
        {"federation.client_images": 96},
        {"federation.base_rounds": 2},
        {"federation.rounds": 2},
    ],
)
def test_only_the_papers_own_sizes_count_as_its_scale(fake, changes):
    asked = replace(request(kind="published", published=["1a"]), profile="paper", overrides=changes)
    run = asked.plan(asked.variants()[0], registry.find_method("uopp").info, 0)
    notes = build_report(asked, [fake(run, [50, 40], [70, 60])], {}).items[0].content.notes
    (note,) = [one for one in notes if "paper's scale" in one or "scales are not comparable" in one]
    assert ("at the paper's scale" in note) == (not changes)
    assert all(key in note for key in changes)


def test_the_audit_shows_the_change_in_rank(fake):
    records = [
        fake(plan("uopp"), [50, 50], [80, 80]),
        fake(plan("fed-ncm"), [60, 60]),
        fake(plan("fed-ncm", shots=1), [9, 9]),
    ]
    first, _, second, _ = (item.content for item in build_audit(records).items)
    assert [formats.plain(cell) for cell in first.rows[1][:10]] == [
        "UOPP",
        "50.00",
        "80.00",
        "50.00",
        "30.00",
        "-",
        "-",
        "2",
        "1",
        "1",
    ]
    assert len(second.rows) == 1


def test_a_missing_run_is_a_dash_with_the_command_that_fills_it(lab, cli, tmp_path):
    (experiment := tmp_path / "my study.toml").write_bytes(
        '\ufeffabout = "caf\xe9"\r\n\r\nmethods = ["Fed_NCM", "teen"]\r\n'.encode()
    )
    common = lab.experiment(experiment, tmp_path / "r")
    out = cli("report", *common, "--out", tmp_path)[1]
    assert re.search(r"TEEN +None +- +-", out)
    assert cli(*shlex.split(re.search("To fill them: ffscil (.*)", out)[1]))[0] == 0
    code = "import sys; from ffscil.cli.main import main; main(); assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", code, "report", *map(str, common), "--out", tmp_path],
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.search(r"TEEN +None +\d", done.stdout) and "To fill" not in done.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("methods = [", "as TOML"),
        ("", "is empty"),
        ("method = []", "method is not a known key"),
        ('methods = ["uop"]', "Did you mean 'uopp'"),
        ('[[outputs]]\nname = "a"\nkind = "sessions"\nvariants = ["defualt"]', "Did you mean 'default'"),
        ('[[outputs]]\nname = "../a"\nkind = "sessions"', "outputs.0.name"),
        ("settings = { method = { rat = 1 } }", "method.rat"),
    ],
)
def test_mistakes_in_an_experiment_file(cli, tmp_path, text, cause):
    (path := tmp_path / "mine.toml").write_text(text)
    code, _, err = cli("sweep", path, "--profile", "demo", "--dry-run")
    assert code == 2 and cause in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("top", ["", "# My study\r\n\r\n", "# a = b\r\n# My study\r\n"])
def test_experiment_files_as_people_save_them(tmp_path, encoding, top):
    text = top + 'about\t=\t"caf\xe9 \\"1\\""\r\n\r\n[settings.backbone]\r\nweights = "models/new/vit.pt"\r\n'
    (path := tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    assert load_experiment(str(path)) == Experiment(
        about='caf\xe9 "1"', settings={"backbone": {"weights": "models/new/vit.pt"}}
    )


def test_an_experiment_without_the_asked_methods_is_no_mistake(cli, tmp_path):
    words = ["ablation", "--profile", "demo", "--methods", "teen", "--results", tmp_path]
    assert "has no run of teen" in cli("sweep", *words)[2] and cli("report", *words, "--out", tmp_path)[0] == 0


def test_experiments_share_their_runs():
    commands = {
        name: {one.command for one in Request(name, load_experiment(name), "laptop").plans()}
        for name in experiment_files()
    }
    assert all(
        commands["table1"] <= commands[name] for name in ("table1b", "table3", "costs", "shots", "heterogeneity")
    )
    assert len(commands["table3"]) == 8 * len(commands["table1"]) and len(commands["ablation"]) == 10


AWKWARD = ["a_b & 50% <b>", "=1+1", "@x", "-2+3", "[1cm]*", r"\input{x} $^~#|`", "naïve 猫"]


def awkward_table():
    return Table(
        [Column("Name"), Column(AWKWARD[0], (AWKWARD[5],))],
        [Block([[name, Number([-1.5])] for name in AWKWARD], AWKWARD[4])],
        AWKWARD,
        "t",
        AWKWARD[0],
        AWKWARD[5],
    )


def test_names_stay_text(tmp_path):
    (document := Document(AWKWARD[0], AWKWARD[0])).add_table(table := awkward_table())
    document.write(tmp_path)
    rows = list(csv.reader(io.StringIO(formats.as_csv(table))))[1:]
    assert [row[0] for row in rows[:4]] == ["a_b & 50% <b>", "'=1+1", "'@x", "'-2+3"] and rows[0][1] == "-1.50"
    page = (tmp_path / "index.html").read_text()
    assert (
        html.escape(AWKWARD[0]) in page and AWKWARD[0] not in page and not re.search(r'(src|href)="(?!data:|#)', page)
    )
    assert r"a\_b \& 50\% \textless{}b\textgreater{}" in latex.as_latex(table) and r"\input" not in latex.as_latex(
        table
    )
    assert r"a\_b \& 50% \<b\>" in formats.as_markdown(table)


@pytest.mark.parametrize("kind", ["sessions", "ablation", "costs", "curves", "partition"])
def test_an_outputs_note_is_shown_as_text(fake, tmp_path, kind):
    asked = request(kind=kind, note="=A1 & <b>\n\n  \\input{x}\n")
    build_report(asked, [fake(plan("uopp"), [50, 50])], {}).write(tmp_path)
    assert html.escape("=A1 & <b> \\input{x}") in (tmp_path / "index.html").read_text()
    for path in tmp_path.glob("t*.tex"):
        assert r"=A1 \& \textless{}b\textgreater{}" in path.read_text() and r"\input" not in path.read_text()
    for path in tmp_path.glob("*.csv"):
        cells = [cell for row in csv.reader(io.StringIO(path.read_text())) for cell in row if "=A1" in cell]
        assert cells and not any(cell.startswith("=") for cell in cells)


@needs_tex
def test_awkward_names_compile(tmp_path):
    (document := Document(AWKWARD[0], AWKWARD[0])).add_table(awkward_table())
    document.write(tmp_path)
    assert tex.check_paper(tmp_path / "paper.tex") == []


def test_awkward_methods_and_classes_from_run_to_report(cli, tmp_path):
    data = toy.write_folders(tmp_path / "data", AWKWARD[:3], train=5, test=1)
    common = [
        "table1",
        "--profile",
        "demo",
        "--dataset",
        "folder",
        "--data",
        data,
        "--results",
        tmp_path,
        *toy.flags(toy.NETWORKS),
    ]
    common += ["--plugin", toy.PLUGINS, "--methods"]
    (experiment := tmp_path / "mine.toml").write_text(
        f"methods = {AWKWARD[:2]}\noutputs = [{{name = 't', kind = 'sessions'}}, {{name = 'f', kind = 'curves'}}]"
    )
    directory = cli("sweep", experiment, *common[1:-1])[1].splitlines()[-1]
    assert cli("report", experiment, *common[1:-1], "--out", tmp_path / "out")[0] == 0
    assert (
        "\n'=1+1," in (tmp_path / "out/t_strict.csv").read_text()
        and ",'=1+1," in cli("export", "--results", tmp_path)[1]
    )
    assert cli("predict", directory, data / "test/=1+1/test0.png", "--plugin", toy.PLUGINS)[1].endswith(",'=1+1\n")


@pytest.mark.parametrize("kind", ["costs", "times", "client-memory", "ablation"])
def test_times_and_memory_from_different_hardware_never_mix(fake, kind):
    def run(name, seed, device, size):
        made = {"train_seconds": [60.0 * size], "test_seconds": [0.0], "peak_memory_bytes": size * 10**9}
        record = fake(plan(name, seed), [50, 50], **made)
        return record.model_copy(update={"provenance": record.provenance | {"device": device}})

    on_cpu = [run("uopp", 0, "cpu", 7), run("fed-ncm", 0, "cpu", 3)]
    on_gpu = [run("uopp", 1, "Big GPU", 1), run("uopp", 2, "Big GPU", 1), run("uopp", 3, "Big GPU", 1)]

    def table(records):
        document = build_report(request(kind=kind), records, {})
        table = next(content for name, content in document.items[0].files.items() if name.endswith(".md"))
        return (table + document.paper_files()["setup.md"]).decode()

    mixed = table(on_cpu + on_gpu)
    assert re.search(r"\|\s+(\*\*)?7\.0", mixed) and not re.search(r"\|\s+(\*\*)?2\.5", mixed)
    assert "other hardware: Big GPU" in mixed and "other hardware" not in table(on_cpu)


@pytest.mark.parametrize("kind", ["costs", "times", "ablation"])
@pytest.mark.parametrize("setup", [{"threads": 2}, {"precision": "bf16"}])
def test_times_from_unlike_setups_carry_a_warning(fake, kind, setup):
    usual = fake(plan("uopp"), [50, 50]).provenance | {"threads": 1, "precision": "fp32"}

    def table(change):
        records = [
            fake(plan("uopp", seed), [50, 50], provenance=one) for seed, one in enumerate([usual, usual | change])
        ]
        document = build_report(request(kind=kind), records, {})
        table = next(content for name, content in document.items[0].files.items() if name.endswith(".md"))
        return (table + document.paper_files()["setup.md"]).decode()

    assert "do not rank" in table(setup) and "do not rank" not in table({})


@pytest.mark.parametrize("name", ["target", "fed-dualp", "teen"])
def test_runs_from_before_a_retuning_stay_apart_and_can_be_reported(fake, name):
    key = f"method.{next(iter(registry.find_method(name).info.grid))}"
    today, earlier = fake(plan(name), [60, 60]), fake(plan(name, **{key: 0.123}), [40, 40], variant={})
    audited = rows_of(audit := build_audit([earlier, today]), next(f for f in audit.items[0].files if ".csv" in f))
    assert set(audited) == {today.label, f"{today.label} ({key.removeprefix('method.')}=0.123)"}
    for overrides, figure in (({}, "60.00"), ({key: 0.123}, "40.00")):
        document = build_report(replace(request(), overrides=overrides), [earlier, today], {})
        assert rows_of(document)[today.label]["Avg"] == figure
