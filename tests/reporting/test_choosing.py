"""The recommendation, the tables by class, site and pair, the sheet of wrong images, and their intervals."""

import csv
import html
import io
import json
import random
import re
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import toy
from ffscil.errors import UserError
from ffscil.plan import plan_run
from ffscil.protocol import evaluation, metrics
from ffscil.protocol.history import Breakdown, Exchange, Score, Session
from ffscil.reporting.figures.maps import confusion_shares
from ffscil.reporting.render.table import Number
from ffscil.reporting.report import build_report
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.statistics.intervals import Z, sampling_error
from ffscil.runs.record import read_record
from ffscil.runs.runner import prepare
from ffscil.sweeps.experiment import Experiment, Request
from ffscil.tasks import Task

NAMES = ["<b>red<b>", "=green", "blue_*", "white", "yellow", "cyan"]
SETTINGS = toy.SETTINGS | {"split.base_classes": "auto", "split.ways": "auto"}


def rows_of(content):
    return list(csv.DictReader(io.StringIO(content.decode())))


def files_of(document):
    return {name: file for item in document.items for name, file in item.files.items()}


@pytest.fixture(scope="module")
def plant(tmp_path_factory, isolated):
    """A run on colours at three sites, in which three test images are of another class than their label says."""
    root = tmp_path_factory.mktemp("plant")
    toy.write_folders(root, NAMES, train=6, test=4)
    swapped = {"white/test0": 0, "white/test1": 0, "cyan/test0": 1}
    for name, colour in swapped.items():
        toy.picture(toy.COLOURS[colour], np.random.default_rng(1)).save(root / "test" / f"{name}.png")
    rows = [("path", "label", "split", "site", "task")]
    for path in sorted(root.rglob("*.png")):
        sites = {"test0": "North", "test1": "South", "test2": "South", "test3": ""}
        site = sites.get(path.stem, "West" if path.parent.name == "white" else ["North", "South"][path.stem < "train3"])
        split, task = path.parent.parent.name, int(path.parent.name in ("blue_*", "cyan"))
        rows.append((path.relative_to(root), path.parent.name, split, site, task))
    with (root / "manifest.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    run = prepare(
        plan_run("fed-ncm", "demo", "folder", SETTINGS | {"federation.clients_per_round": 3}), root, root / "r"
    )
    words = ["--profile", "demo", "--dataset", "folder", "--methods", "fed-ncm", *toy.flags(run.plan.changed)]
    (root / "mine.toml").write_text('about = "mine"')
    return SimpleNamespace(root=root, directory=run.execute(), report=["report", root / "mine.toml", *words])


def test_a_report_on_own_data_shows_the_planted_mistakes(plant, cli, tmp_path):
    code, printed, _ = cli(*plant.report, "--results", plant.root / "r", "--out", tmp_path)
    assert code == 0 and printed.startswith("Recommendation\n\nOnly Fed-NCM has been run")
    assert "87.5% of 24 test images" in " ".join(printed.split())

    def table(name, *columns):
        return [tuple(row[column] for column in columns) for row in rows_of((tmp_path / f"{name}.csv").read_bytes())]

    assert table("classes_strict", "Class", "Task", "Fed-NCM") == [
        ("<b>red<b>", "0", "100.0"),
        ("'=green", "0", "100.0"),
        ("white", "0", "50.0"),
        ("yellow", "0", "100.0"),
        ("blue_*", "1", "100.0"),
        ("cyan", "1", "75.0"),
    ]
    assert table("sites_strict", "Site", "Scored on", "Test images", "Fed-NCM") == [
        ("North", "its own images", "6", "66.7"),
        ("South", "its own images", "12", "91.7"),
        ("West", "its classes", "4", "50.0"),
        ("(no site)", "", "6", "100.0"),
    ]
    pairs = table("confusions_strict", "True class", "Taken for", "Images", "Share of the class (%)")
    assert pairs == [("white", "<b>red<b>", "2.0", "50.0"), ("cyan", "'=green", "1.0", "25.0")]

    page, markdown = ((tmp_path / name).read_text() for name in ("index.html", "recommendation.md"))
    mistake = "to take 'white' for '<b>red<b>'"
    assert mistake in html.unescape(page.partition("<nav>")[0]) and "<b>red" not in page
    assert markdown.startswith("# Recommendation\n\nOnly Fed-NCM") and r"'\<b\>red\<b\>'" in markdown
    assert not list(tmp_path.glob("wrong*")) and ".png" not in (plant.directory / "record.json").read_text()


def test_the_sheet_shows_the_wrong_files_and_needs_the_data(plant, cli, tmp_path):
    words = [*plant.report, "--results", plant.root / "r", "--out", tmp_path, "--wrong-images"]
    code, _, error = cli(*words)
    assert code == 2 and "needs the data" in error and "--data" in error and not list(tmp_path.iterdir())
    code, _, error = cli(*words, "--data", plant.root)
    assert code == 0 and "3 of 24 test images wrong" in error
    listed = [row["path"] for row in rows_of((tmp_path / "wrong-images.csv").read_bytes())]
    assert listed == [str(plant.root / "test" / f"{name}.png") for name in ("white/test0", "white/test1", "cyan/test0")]
    sheet = np.asarray(Image.open(tmp_path / "wrong-images.png"))
    tiles = [sheet[50:180, left : left + 140].mean((0, 1)) for left in (20, 190, 360)]
    assert np.allclose(tiles, [toy.COLOURS[0], toy.COLOURS[0], toy.COLOURS[1]], atol=8)


def test_an_older_record_reports_and_says_what_it_lacks(plant, cli, tmp_path):
    path = shutil.copytree(plant.directory, tmp_path / "r" / plant.directory.name) / "record.json"
    stored = json.loads(path.read_text())
    del stored["sessions"][-1]["breakdown"]
    path.write_text(json.dumps(stored))
    (out := tmp_path / "out").mkdir()
    cli(*plant.report, "--results", plant.root / "r", "--out", out, "--wrong-images", "--data", plant.root)
    assert (out / "wrong-images.png").exists() and (out / "confusions_strict.md").exists()  # they are of other runs
    code, printed, error = cli(*plant.report, "--results", tmp_path / "r", "--out", out, "--wrong-images")
    assert code == 0 and "87.5" in printed and "no sheet of wrong images: an earlier ffscil" in error
    assert "They lack the confused pairs" in (out / "classes_strict.md").read_text()
    assert "cover the seeds alone" in (out / "setup.md").read_text()
    assert [row["Site"] for row in rows_of((out / "sites_strict.csv").read_bytes())] == [
        f"client {n}" for n in range(3)
    ]
    assert not [*out.glob("wrong*"), *out.glob("confusions*")]


@pytest.mark.parametrize(
    "damage",
    [{"confusions": [[0, 6, 1]]}, {"mistakes": [[0, 6]]}, {"sites": [{"name": "a", "total": 1, "correct": 2}]}],
)
def test_a_damaged_breakdown_is_refused(plant, tmp_path, damage):
    stored = json.loads((plant.directory / "record.json").read_text())
    stored["sessions"][-1]["breakdown"] |= damage
    (tmp_path / "record.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="is damaged"):
        read_record(tmp_path)


def test_a_breakdown_stays_small_and_keeps_every_pair_with_the_commonest_first():
    chance = np.random.default_rng(0)
    labels, answers = chance.integers(100, size=(2, 10_000))
    made = evaluation.breakdown(SimpleNamespace(named_sites=None), chance.permutation(10_000), labels, answers)
    counts = Counter(pair for pair in zip(labels, answers, strict=True) if pair[0] != pair[1])
    assert [count for _, _, count in made.confusions] == [count for _, count in counts.most_common()]
    assert all(counts[true, answer] == count for true, answer, count in made.confusions)
    assert len(made.mistakes) == 500 and len(made.model_dump_json()) < 6000 + 10 * len(counts)


@pytest.fixture
def report(plant):
    """The files of a report on made-up runs: by method, each seed's wrong images among two classes of these sizes."""
    template = read_record(plant.directory)
    shape = replace(template.shape, class_names=["old", "new"], tasks=[Task(0, 0, 1, 1), Task(1, 1, 2, 1)])

    def record(plan, wrong, size, megabytes, listed):
        totals = [size, size] if isinstance(size, int) else size
        labels = [int(row >= totals[0]) for row in wrong]
        correct = [totals[label] - labels.count(label) for label in (0, 1)]
        sessions = []
        for stop in (1, 2):
            scores = dict.fromkeys(metrics.PROTOCOLS, Score(correct=correct[:stop], routed=None, novel_loss=None))
            sessions.append(Session(total=totals[:stop], protocols=scores, by_batch_size={}))
        mistakes = [(row, 1 - label) for row, label in zip(wrong, labels, strict=True)] if listed else []
        sessions[-1].breakdown = Breakdown(confusions=[], mistakes=mistakes)
        sent = Exchange(**dict(template.exchanges[0]) | {"bytes_up": megabytes * 10**6, "bytes_down": 0})
        own = {"method": plan.method.name, "method_version": plan.method.version, "dataset": plan.dataset}
        own |= {"settings": plan.flat, "shape": shape, "sessions": sessions, "exchanges": [sent]}
        return template.model_copy(update=own | {"holdings": {}, "data_notes": []})

    def files(wrong, size=50, megabytes=None, listed=True, dataset="folder", ours=None, **experiment):
        experiment = Experiment.model_validate({"methods": list(wrong), "floor": [], **experiment})
        request = Request("mine.toml", experiment.with_grids_spelt_out(), "demo", dataset, ours=ours)
        records = [
            record(request.plan(variant, method, seed), list(rows), size, (megabytes or {}).get(method.name, 1), listed)
            for variant in request.variants()
            for method in request.methods_of(variant)
            for seed, rows in enumerate(wrong[method.name])
        ]
        return files_of(build_report(request, records, {}))

    return files


def verdicts(files):
    return [(row["Method"], row["Verdict"]) for row in rows_of(files["recommendation.csv"])]


def test_the_recommendation_names_the_best_its_equals_and_their_costs(report):
    wrong = {"fed-ncm": [range(12)], "teen": [range(10)], "fed3r": [range(40)]}
    files = report(wrong, megabytes={"teen": 30, "fed-ncm": 2})
    assert verdicts(files) == [("TEEN", "best"), ("Fed-NCM", "too close to tell"), ("Fed3R", "behind")]
    text = files["recommendation.md"].decode()
    # Wilson's interval for 90 of 100 starts at 82.6.
    for words in ("Use TEEN.", "90.0% of 100 test images (95% interval: 82.6 to 97.4)", "30.00 MB of traffic"):
        assert words in text
    for words in ("from Fed-NCM (88.0%", "take Fed-NCM", "only one seed", "only 100 test images", "flatters"):
        assert words in text
    assert "one seed" not in report({name: rows * 3 for name, rows in wrong.items()})["recommendation.md"].decode()
    assert "recommendation.md" not in report(wrong, dataset="digits")


def test_a_model_that_names_only_the_commonest_class_is_not_recommended(report):
    # TEEN gets 90 of 90 and 0 of 10, and Fed-NCM 72 of 90 and 9 of 10.
    files = report({"teen": [range(90, 100)], "fed-ncm": [[*range(18), 99]]}, size=[90, 10])
    rows = [(row["Method"], row["Accuracy"], row["Of all images"]) for row in rows_of(files["recommendation.csv"])]
    assert rows == [("Fed-NCM", "85.0", "81.0"), ("TEEN", "50.0", "90.0")]
    assert verdicts(files)[1] == ("TEEN", "behind")
    for name in ("recommendation.md", "accuracy_strict.md"):
        assert "The commonest class, 'old', has 90.0% of the test images" in files[name].decode()
    no_better = report({"teen": [range(90, 100)], "fed-ncm": [range(95)]}, size=[90, 10])["recommendation.md"]
    assert b"Use none of these. Even the best, TEEN," in no_better


def test_the_report_says_how_many_images_were_used_and_how_to_use_all(lab, cli, tmp_path):
    (experiment := tmp_path / "mine.toml").write_text('methods = ["fed-ncm"]')
    capped = ["--set", "split.base_images=3", "--set", "shots=2", "--set", "federation.clients_per_round=4"]
    words = lab.experiment(experiment, tmp_path / "r", *capped)
    assert cli("sweep", *words)[0] == 0
    printed = cli("report", *words, "--out", tmp_path / "out")[1]
    assert "trained on 3 images of a base class and 2 of a novel class" in printed
    code, out, _ = cli(*shlex.split(re.search("To train it on all of your images: ffscil (.*)", printed)[1]))
    record, images = read_record(Path(out.splitlines()[-1])), len(list((lab.data / "train/class0").iterdir()))
    assert code == 0 and {count for task in record.shape.tasks for count in record.distinct_images(task)} == {images}
    assert record.settings["all_images"]


def test_each_row_of_confusions_has_its_own_number_of_seeds(plant):
    record = read_record(plant.directory)
    older = record.model_copy(deep=True, update={"settings": record.settings | {"seed": 1}})
    older.sessions[-1].breakdown = None
    experiment = Experiment.model_validate({"methods": ["fed-ncm"]})
    request = Request(
        "mine.toml", experiment, "demo", "folder", overrides=record.variant | {"shots": record.settings["shots"]}
    )
    files = files_of(build_report(request, [record, older], {}))
    assert rows_of(files["classes_strict.csv"])[0]["Setting"].endswith("; 2 seeds.")
    row = rows_of(files["confusions_strict.csv"])[0]
    assert (row["Images"], row["Seeds"]) == ("2.0", "1") and row["Setting"].endswith("; 1 seed.")


def test_the_confusion_matrix_holds_the_planted_mistakes(plant):
    record = read_record(plant.directory)
    names, shares = confusion_shares(Entry(None, None, {0: record}, []))
    found = {(names[true], names[answer]): shares[true, answer] for true, answer in zip(*shares.nonzero(), strict=True)}
    right = {(name, name): {"white": 50, "cyan": 75}.get(name, 100) for name in NAMES}
    assert found == right | {("white", NAMES[0]): 50, ("cyan", NAMES[1]): 25}


def test_a_lead_must_hold_image_by_image_and_seed_by_seed(report):
    def verdict(best, rival, **more):
        return verdicts(report({"teen": best, "fed3r": rival}, **more))[1][1]

    # McNemar's exact test needs 6 images that only one method gets right.
    assert verdict([range(20)], [range(25)]) == "too close to tell"
    assert verdict([range(20)], [range(26)]) == "behind"
    assert verdict([range(20)], [range(50, 76)]) == "too close to tell"  # the same counts, on other images
    assert verdict([range(20)], [range(26)], listed=False) == "too close to tell"
    assert verdict([range(20)] * 3, [range(30)] * 3) == "behind"
    assert verdict([range(20)] * 3, [range(15), range(25), range(50)]) == "too close to tell"  # the same mean


def test_of_equals_the_cheapest_is_best_and_a_marked_row_is_not_recommended(report):
    files = report({"fed-ncm": [range(9)], "teen": [range(9)]}, megabytes={"fed-ncm": 5})
    assert "Use TEEN. It shares the best score" in files["recommendation.md"].decode()
    # TEEN gets the most images right, but it starts at 60% where class means score 100%.
    text = report({"fed-ncm": [range(50, 100)], "teen": [range(20)]}, floor="fed-ncm")["recommendation.md"].decode()
    assert "Use TEEN" not in text and "look into its mark" in text and "marks TEEN (low start)" in text


def test_settings_of_a_method_compete_and_those_of_the_problem_do_not(report):
    files = report({"teen": [range(5)], "fed-ncm": [range(9)]}, grid={"shots": [1, 5], "method.shift": [0.1, 0.6]})
    rows = rows_of(files["recommendation.csv"])
    assert [row["Method"].partition(" ")[0] for row in rows] == ["TEEN", "TEEN", "Fed-NCM"] * 2
    assert [row["Block"] for row in rows] == ["shots=1"] * 3 + ["shots=5"] * 3


def test_the_sampling_error_reaches_the_farther_end_of_wilsons_interval():
    chance = random.Random(0)
    for total in (1, 2, 10, 57, 1000):
        for correct in (0, chance.randint(0, total), total):
            ends = stats.binomtest(correct, total).proportion_ci(method="wilson")
            farther = max(abs(end - correct / total) for end in ends)
            assert Z * sampling_error(correct, total) == pytest.approx(100 * farther, rel=1e-5)


def test_intervals_cover_the_true_accuracy_where_the_seeds_alone_do_not():
    chance, covered = np.random.default_rng(0), Counter()
    for _ in range(500):
        difficulty = chance.random(40)  # all seeds share these test images
        correct = [int((difficulty < 0.8 + luck).sum()) for luck in chance.normal(0, 0.02, 3)]
        values = [100 * count / 40 for count in correct]
        covered["seeds"] += abs(np.mean(values) - 80) <= Number(values).interval
        covered["both"] += (
            abs(np.mean(values) - 80) <= Number(values, sampling=sampling_error(np.mean(correct), 40)).interval
        )
    assert covered["both"] >= 475 and covered["seeds"] < 350


def test_tables_include_the_sampling_error_on_own_data_or_few_images(report):
    def last_interval(size, dataset):
        files = report({"teen": [range(size // 5)] * 3}, size, dataset=dataset)
        return rows_of(files["accuracy_strict_ci.csv"])[0]["1 ci95"]

    assert [last_interval(50, "digits"), last_interval(500, "folder")] == ["7.44", "2.02"]
    assert last_interval(500, "digits") == "0.00"  # a benchmark's fixed test set


def test_steady_seeds_do_not_decide_a_paired_test_on_few_images(report):
    wrong = {"teen": [range(5)] * 4, "fed3r": [range(count) for count in (8, 8, 8, 9)]}
    rival = rows_of(report(wrong, ours="teen")["accuracy_paired_strict.csv"])[0]
    assert (rival["Verdict"], rival["Seeds needed"]) == ("undecided", "more test images")
    many = rows_of(report(wrong, 500, dataset="digits", ours="teen")["accuracy_paired_strict.csv"])[0]
    assert many["Verdict"] == "ours better"
