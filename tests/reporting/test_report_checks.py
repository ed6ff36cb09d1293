"""What a report says about its rows: which records they hold, their sanity, their machines and their checkpoints."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import timm

from ffscil import registry
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.plan import parse_assignments
from ffscil.protocol import metrics
from ffscil.protocol.history import Score, Session
from ffscil.reporting.audit import build_audit
from ffscil.reporting.render import formats
from ffscil.reporting.report import build_report
from ffscil.reporting.tables.published import published_rows
from ffscil.runs.balance import frozen_average
from ffscil.runs.results import records_like
from ffscil.sweeps.experiment import Experiment, Request
from ffscil.tasks import Task
from reports import checks_of, notes_of, plan, request, rows_of


def without(record, *keys):
    """As if it were from before these settings existed."""
    settings = {key: value for key, value in record.settings.items() if key not in keys}
    return record.model_copy(update={"settings": settings, "variant": {}})


def in_cifar_sessions(record, row):
    """The record with 60 + 8 x 5 classes, and this accuracy in each session."""
    stops = range(60, 101, 5)
    sessions = []
    for stop, figure in zip(stops, row, strict=True):
        score = Score(correct=[round(100 * figure)] * stop, routed=None, novel_loss=None)
        sessions.append(
            Session(total=[10_000] * stop, protocols=dict.fromkeys(metrics.PROTOCOLS, score), by_batch_size={})
        )
    tasks = [Task(index, stop - 5 if index else 0, stop, 1) for index, stop in enumerate(stops)]
    shape = replace(record.shape, class_names=["c"] * 100, tasks=tasks)
    return record.model_copy(update={"sessions": sessions, "shape": shape})


@pytest.mark.parametrize("name", registry.built_in_methods())
def test_a_methods_toml_holds_the_defaults_of_its_code(name):
    """Reports read the former, and a run's identity the latter."""
    entry = registry.find_method(name)
    fields = entry.load().Settings.model_fields
    in_code = {
        key: spec.get_default(call_default_factory=True) for key, spec in fields.items() if not spec.is_required()
    }
    assert entry.info.defaults.keys() <= fields.keys()
    assert {key: in_code.get(key, value) for key, value in entry.info.defaults.items()} == entry.info.defaults


@pytest.mark.parametrize(
    ("name", "key", "in_code"), [("fed-calib", "method.second_view", True), ("fed-ncm", "augment", "crop")]
)
def test_a_record_that_lacks_a_setting_ran_with_the_codes_default(fake, name, key, in_code):
    old = without(fake(plan(name), [50, 50]), key)
    assert plan(name).flat[key] != in_code
    assert records_like(plan(name), [old]) == [] and records_like(plan(name, **{key: in_code}), [old]) == [old]


def test_the_tuning_stream_counts_only_where_tuning_is_on(fake):
    wider, on = {"tuning.base_classes": 33}, {"tuning.enabled": True}
    off, trial = fake(plan("teen", **wider), [50, 50]), fake(plan("teen", **wider, **on), [50, 50])
    assert records_like(plan("teen"), [off, trial]) == [off]
    assert records_like(plan("teen", **on), [off, trial]) == []
    assert records_like(plan("teen", **wider, **on), [off, trial]) == [trial]


def test_the_audit_groups_old_records_with_new_ones_and_names_the_outdated(fake):
    records = [
        without(fake(plan("fed-calib", 0), [40, 40]), "federation.dropout", "method.whiten"),
        fake(plan("fed-calib", 1, **{"tuning.ways": 7}), [60, 60]),
        without(fake(plan("fed-calib", 0), [70, 70]), "method.second_view"),
        fake(plan("fed-calib", 0), [80, 80], method_version=0),
        without(fake(plan("fed-ncm"), [9, 9]), "augment"),
    ]
    tables = [item.content for item in build_audit(records).items[::2]]
    (outdated,), (usual,) = ([one for one in tables if ("augment=crop" in one.context) == old] for old in (True, False))
    assert {row[0]: row[1].text for row in usual.rows} == {
        "Fed-Calib": "50.00",
        "Fed-Calib (second_view=true)": "70.00",
        "Fed-Calib (version 0)": "80.00",
    }
    assert [row[0] for row in outdated.rows] == ["Fed-NCM"]


def test_the_audit_names_a_run_by_its_departures_from_todays_preset(fake):
    once_a_variant = fake(plan("fed-calib"), [50, 50], variant={"method.second_view": False})
    as_released = fake(plan("uopp", follow="release"), [50, 50])
    tables = [item.content for item in build_audit([once_a_variant, as_released]).items[::2]]
    assert [row[0] for table in tables for row in table.rows] == ["Fed-Calib", "UOPP"]
    assert "profile laptop with follow=release;" in tables[1].context


def test_the_audit_holds_a_many_shot_run_against_the_many_shot_preset(fake):
    few_shot_rate = {"method.few_shot_rate": plan("pilora").method_settings["few_shot_rate"]}
    records = [fake(plan("pilora", shots="all", **changes), [50, 50]) for changes in ({}, few_shot_rate)]
    usual, changed = sorted(row[0] for row in build_audit(records).items[0].content.rows)
    assert usual == "PILoRA" and "few_shot_rate" in changed


def test_a_note_gives_the_settings_that_report_older_runs(fake):
    def in_paper(name, **overrides):
        return replace(request(), profile="paper", overrides=overrides), registry.find_method(name).info

    earlier = {"backbone.name": "google/vit-base-patch16-224", "method.second_view": True}
    asked, method = in_paper("fed-calib", **earlier)
    old = without(
        fake(asked.plan(asked.variants()[0], method, 0), [80, 80]), "backbone.normalise", "backbone.test_crop"
    )
    asked = replace(asked, overrides={})
    document = build_report(asked, [old], {})
    assert rows_of(document)["Fed-Calib"]["Avg"] == "-"
    words = shlex.split(re.search("To report them, add: (.*)", notes_of(document))[1])
    overrides = parse_assignments(words[3::2])
    assert words[:2] == ["--methods", "fed-calib"]
    assert overrides == earlier | {"backbone.normalise": "checkpoint", "backbone.test_crop": 1.0}
    document = build_report(replace(asked, overrides=overrides), [old], {})
    assert rows_of(document)["Fed-Calib"]["Avg"] == "80.00" and "To report them" not in notes_of(document)


def test_no_note_offers_another_rows_runs_or_settings_that_a_variant_fixes(fake):
    variants = [{"name": "plain"}, {"name": "one", "settings": {"shots": 1}}]
    asked = Request("mine.toml", Experiment.model_validate({"methods": ["teen"], "variants": variants}), "laptop")
    for records in ([fake(plan("teen", shots=1), [9, 9])], [fake(plan("teen", shots=k), [9, 9]) for k in (3, 5)]):
        assert "To report them" not in notes_of(build_report(asked, records, {}))


def test_the_guard_by_hand(fake):
    # Each session adds as many test images as session 0 has, so a model that starts at 60 and never learns again
    # scores 60, 30 and 20. Their mean is 36.67, and 0.9 of it is 33. And 0.75 of the class means' 80 is 60.
    rows = {
        "fed-ncm": [80, 70, 60],
        "teen": [60, 20, 19.03],
        "fed3r": [60, 20, 18.97],
        "uopp": [59.9, 50, 50],
        "pilora": [30, 1, 1],
    }
    records = [fake(plan(name), row) for name, row in rows.items()]
    assert frozen_average(records[1], "strict") == pytest.approx(110 / 3)
    document = build_report(request(), records, {})
    assert checks_of(document) == {"Fed3R": "low Avg", "UOPP": "low start", "PILoRA": "low start, low Avg"}
    assert "UOPP 59.9 against 80.0" in notes_of(document) and "Fed3R 33.0 against 36.7" in notes_of(document)
    assert "not checked" not in notes_of(document)


@pytest.mark.parametrize("kind", ["sessions", "summary", "ablation", "published", "audit"])
def test_every_format_of_every_accuracy_table_marks_and_explains(fake, tmp_path, kind):
    records = [fake(plan("fed-ncm"), [80, 70]), fake(plan("uopp"), [70, 5])]
    document = build_audit(records) if kind == "audit" else build_report(request(kind=kind), records, {})
    document.write(tmp_path)
    table = document.items[0].content
    markdown, latex, values = ((tmp_path / f"{table.name}.{suffix}").read_text() for suffix in ("md", "tex", "csv"))
    page, appendix = ((tmp_path / name).read_text() for name in ("index.html", "setup.tex"))
    assert all(re.search("low Avg(?!:)", text) for text in (markdown, values, page, formats.as_text(table)))
    assert len(re.findall(r"\$\^\{\w*c\w*\}\$", latex)) == 1 and "fails a sanity check" in latex
    assert all("37.5 against 52.5" in text for text in (values, page, appendix))


def test_a_sound_table_has_no_marks_and_csv_keeps_its_columns(fake):
    document = build_report(request(by_backbone=True), [fake(plan("fed-ncm"), [80, 70])], {})
    assert "Check" not in formats.as_text(document.items[0].content)
    released = ["Method", "Trainable", "0", "1", "Avg", "PD", "Gap", "Protocol", "Setting"]
    assert list(rows_of(document)["Fed-NCM"]) == [*released, "Check", "Backbone", "Notes"]


def test_each_protocol_is_judged_by_its_own_figures(fake):
    document = build_report(request(), [fake(plan("uopp"), [70, 5], [70, 70])], {})
    assert checks_of(document) == {"UOPP": "low Avg"} and checks_of(document, "t_released.csv") == {}


def test_no_row_of_the_published_table_1a_is_marked(fake):
    names = {entry.info.label: name for name, entry in registry.built_in_methods().items()}
    printed = [row for row in published_rows() if row.table == "1a"]
    records = [in_cifar_sessions(fake(plan(names[row.method]), [1]), row.sessions) for row in printed]
    shares = {r.label: metrics.average(r.row("strict")) / frozen_average(r, "strict") for r in records}
    assert len(shares) == 10 and 0.97 <= min(shares.values()) < 0.98
    assert shares["TARGET"] == pytest.approx(1, abs=1e-3)  # it never names a novel class
    assert checks_of(build_report(request(), records, {})) == {}


def test_the_floor_is_that_of_the_rows_own_backbone_data_and_split(fake):
    rows = [fake(plan("lga"), [40, 30]), fake(plan("uopp"), [40, 30])]
    unlike = [
        fake(plan("fed-ncm", **{"split.base_images": 7}), [99, 99]),
        fake(plan("fed-ncm", **{"backbone.size": 224}), [99, 99]),
        fake(plan("fed-ncm", shots=1), [99, 99], data_fingerprint="other"),
    ]
    document = build_report(request(), [*rows, *unlike, fake(plan("fed-ncm-cnn"), [46, 40])], {})
    assert checks_of(document) == {} and "Session 0 was not checked for UOPP, since" in notes_of(document)
    document = build_report(request(), [*rows, fake(plan("fed-ncm", shots=1), [76, 70])], {})
    assert checks_of(document) == {"UOPP": "low start"}
    assert re.search("not checked for LGA,.*ffscil run --method fed-ncm-cnn --profile laptop", notes_of(document))


def test_a_floor_of_the_same_seed_and_federation_is_preferred(fake):
    others = [fake(plan("fed-ncm", 0), [90, 90]), fake(plan("fed-ncm", 1, **{"federation.dropout": 0.3}), [90, 90])]
    records = [*others, fake(plan("fed-ncm", 1), [50, 50]), fake(plan("uopp", 1), [40, 40])]
    assert checks_of(build_report(request(), records, {})) == {}


def test_an_experiment_may_name_its_own_floor(fake):
    experiment = request().experiment.model_copy(update={"floor": "fed3r"})
    records = [fake(plan("fed3r"), [90, 90]), fake(plan("uopp"), [60, 60]), fake(plan("lga"), [9, 9])]
    document = build_report(Request("mine.toml", experiment, "laptop", methods=["uopp", "lga"]), records, {})
    assert list(rows_of(document)) == ["LGA", "Fed3R", "UOPP"] and checks_of(document) == {"UOPP": "low start"}
    assert "add class means on the CNN" in notes_of(document)


def test_the_guard_serves_a_plug_in_on_own_data(lab, cli, tmp_path):
    (plugin := tmp_path / "guess.py").write_text(
        "from ffscil.method import MethodInfo\n"
        "from ffscil.methods.fed_ncm import FedNCM\n"
        "class Contrary(FedNCM):\n"
        "    info = MethodInfo('contrary')\n"
        "    def predict(self, *arguments):\n"
        "        return -super().predict(*arguments)\n"
    )
    words = lab.experiment("table1", tmp_path / "r", "--plugin", plugin, "--methods", "contrary")
    (experiment := tmp_path / "mine.toml").write_text('about = "mine"')
    assert cli("sweep", experiment, *words[1:])[0] == 0
    out = cli("report", experiment, *words[1:], "--out", tmp_path)[1]
    assert "low start" not in out
    assert cli(*shlex.split(re.search("To check it: ffscil (.*)", out)[1]))[0] == 0
    out = cli("report", experiment, *words[1:], "--out", tmp_path)[1]
    assert re.search(r"contrary +None .* low start", out) and "not checked" not in out
    assert "vit starts from random weights" in (tmp_path / "setup.md").read_text()


def test_a_table_names_the_runs_on_another_device_or_precision(fake):
    def run(name, seed, device="cpu", precision="bf16"):
        record = fake(plan(name, seed), [50, 50])
        return record.model_copy(update={"provenance": record.provenance | {"device": device, "precision": precision}})

    usual = [run("fed-ncm", 0), run("fed-ncm", 1), run("teen", 0)]
    assert "differ in device" not in notes_of(build_report(request(), usual, {}))
    records = [*usual, run("teen", 1, precision="fp32"), run("uopp", 0, "H100"), run("uopp", 1, "H100")]
    for document in (build_report(request(), records, {}), build_audit(records)):
        assert "H100 in bf16 for UOPP; cpu in fp32 for TEEN (seed 1); cpu in bf16 for the rest." in notes_of(document)


@pytest.mark.parametrize(
    ("name", "settings", "dataset", "expected"),
    [
        ("uopp", {}, "cifar100", "facebook/dinov2-small was pretrained without labels .*95 of CIFAR-100's"),
        ("lga", {}, "cifar100", "timm/resnet18.a1_in1k was pretrained with labels .*25 of CIFAR-100's"),
        ("uopp", {"backbone.name": "vit_base_patch16_224.augreg_in21k"}, "miniimagenet", "21k: all 100 classes"),
        ("uopp", {}, "folder", "its overlap with the classes of own images is unknown"),
        ("uopp", {"backbone.name": "someone/vit"}, "cifar100", "What someone/vit was pretrained on is unknown"),
        ("uopp", {"backbone.weights": "w.pt@1f"}, "cifar100", "What w.pt@1f was pretrained on is unknown"),
        ("lga", {"backbone.cnn_weights": "random"}, "cub200", "resnet18 starts from random weights"),
    ],
)
def test_a_table_says_what_its_checkpoint_may_have_seen(fake, name, settings, dataset, expected):
    asked = replace(request(kind="costs"), dataset=dataset, overrides=settings)
    record = fake(asked.plan(asked.variants()[0], registry.find_method(name).info, 0), [50, 50])
    assert re.search(expected, notes_of(build_report(asked, [record], {})))


@pytest.mark.parametrize(("images", "subset"), [("imagenet-1k", ""), ("imagenet-21k", "21k_goog"), ("lvd-142m", "22k")])
def test_miniimagenets_overlap_is_that_of_timms_class_lists(images, subset):
    synsets = set((Path(timm.__file__).parent / f"data/_info/imagenet{subset}_synsets.txt").read_text().split())
    ours = set(re.findall(r"n\d{8}", (package_dir("ffscil.datasets") / "miniimagenet.py").read_text()))
    stated = read_toml(package_dir("ffscil.reporting") / "pretraining.toml")["overlap"][images]["miniimagenet"]
    assert stated.startswith(f"all {len(ours & synsets)} classes")
