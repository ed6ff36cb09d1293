"""`ffscil learn`."""

import shutil
import zipfile

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import toy
from ffscil import load_model
from ffscil.deploy.calibration_run import execute_and_calibrate
from ffscil.deploy.learning import learn
from ffscil.deploy.lessons import find_lesson, with_known_spellings
from ffscil.errors import UserError

ALL_HELD = {"federation.class_share": 1.0}
ONE_TASK_LESS = ALL_HELD | {"split.few_shot_tasks": 1}


def shots_of(trace, *labels):
    scenario = trace.partition.scenario
    return {f"class{label}": scenario.train_images.read(scenario.train_rows[label]) for label in labels}


def pictures(label, count):
    random = np.random.default_rng(label)
    return np.stack([toy.picture(toy.COLOURS[label], random) for _ in range(count)])


def photos(folder, label, count):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(label)
    for index in range(count):
        toy.picture(toy.COLOURS[label], random).save(folder / f"{label}-{index}.png")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(lab):
    return execute_and_calibrate(lab.prepare("fed-calib", **ONE_TASK_LESS))


@pytest.mark.parametrize(
    "method", ["fed-ncm", "fed-ncm-cnn", "fed3r", "teen", "fed-calib", "fed-ncm-lora", "fed-calib-lora"]
)
def test_it_equals_a_run_that_had_those_classes_as_its_last_task(lab, method, tmp_path):
    whole = lab.trace(method, **ALL_HELD)
    shorter = load_model(lab.prepare(method, **ONE_TASK_LESS).execute())
    taught, _ = learn(shorter, shots_of(whole, 6, 7))
    expected, images = load_model(whole.directory), whole.test_images().permute(0, 2, 3, 1).numpy()
    assert taught.classes == expected.classes and len(shorter.classes) == 6
    np.testing.assert_allclose(taught.scores(images), expected.scores(images), atol=2e-3, rtol=1e-3)


def test_uopp_learns_tasks_of_any_width_and_keeps_what_it_had(lab):
    model = load_model(lab.trace("uopp", rectify=True, **ALL_HELD, **{"split.base_classes": 3, "split.ways": 1,
        "split.few_shot_tasks": 1}).directory)  # fmt: skip
    taught, _ = learn(model, {"class4": pictures(4, 5), "class5": pictures(5, 2), "class6": pictures(6, 1)})
    taught, _ = learn(taught, {"class7": pictures(7, 5)})
    assert [task.ways for task in taught.shape.tasks] == [3, 1, 3, 1]
    for name in ("prompts", "keys", "means"):
        assert taught.state[name][: len(model.state[name])].equal(model.state[name])
    assert taught.predict(np.concatenate([pictures(label, 6)[5:] for label in (4, 5, 6, 7)])) == taught.classes[4:]
    with pytest.raises(UserError, match="already has the class 'class0'"):
        learn(taught, {"class0": pictures(0, 2)})


@pytest.mark.parametrize("method", ["fed-ncm", "fed3r", "fed-calib"])
def test_images_in_two_lessons_equal_the_same_images_in_one(lab, method):
    model, images = load_model(lab.trace(method, **ALL_HELD).directory), pictures(1, 7) // 2
    at_once, _ = learn(model, {"dark": images})
    in_turn, (progress,) = learn(learn(model, {"dark": images[:2]})[0], {"dark": images[2:]})
    assert not progress.is_new and in_turn.classes == at_once.classes
    np.testing.assert_allclose(in_turn.scores(images), at_once.scores(images), atol=2e-3, rtol=1e-3)


def test_the_command_teaches_a_run_and_then_its_own_result(run, cli, tmp_path):
    before, test = (
        contents(run),
        [photos(tmp_path / f"test{label}", label, 6) / f"{label}-5.png" for label in (0, 6, 7)],
    )
    assert load_model(run).predict(test, unknown=True) == ["class0", "unknown", "unknown"]

    code, out, said = cli("learn", run, photos(tmp_path / "pink", 6, 5), "--out", tmp_path / "first")
    assert (code, out) == (0, f"{tmp_path / 'first'}\n") and "'pink' from 5 images. Left out in turn, 5 of 5" in said
    assert load_model(tmp_path / "first").predict(test, unknown=True) == ["class0", "pink", "unknown"]

    photos(tmp_path / "more" / "black", 7, 1)
    photos(tmp_path / "more" / "Class_0", 0, 3)
    code, _, said = cli("learn", tmp_path / "first", tmp_path / "more", "--out", tmp_path / "second")
    second = load_model(tmp_path / "second")
    assert code == 0 and "Added 3 images to 'class0'" in said and second.classes[6:] == ["pink", "black"]
    assert second.state["counts"].tolist() == [11, 8, 8, 8, 5, 5, 5, 1]
    assert second.calibration.counts == [11, *load_model(run).calibration.counts[1:], 5, 1]
    assert second.predict(test) == ["class0", "pink", "black"]
    assert contents(run) == before


def test_an_image_is_never_learned_twice(run, cli, tmp_path):
    first, second, folder = tmp_path / "first", tmp_path / "second", photos(tmp_path / "pink", 6, 5)
    shutil.copy(folder / "6-0.png", folder / "copy.png")
    assert "'pink' from 5 images" in cli("learn", run, folder, "--out", first)[2]
    code, _, said = cli("learn", first, folder, "--out", second)
    assert code == 2 and "already been taught all" in said and not second.exists()
    code, _, said = cli("learn", first, folder, "--name", "rose", "--out", second)
    assert code == 2 and "'rose' is also taught as 'pink'" in said

    code, _, said = cli("learn", first, photos(folder, 6, 7), "--out", second)
    assert code == 0 and "Passed over 6 images of 'pink'" in said and "Added 2 images" in said
    assert load_model(second).state["counts"][-1] == 7
    card = (second / "README.md").read_text()
    assert "| class0 | in the base task | 8 |" in card and "| class5 | in task 1 | 5 |" in card
    assert "| pink | taught after the run | 7 |" in card and "a checksum of each image" in card


def test_two_spellings_of_a_new_class_are_refused(run, cli, tmp_path):
    photos(tmp_path / "new" / "maple tree", 6, 2)
    photos(tmp_path / "new" / "maple_tree", 7, 2)
    code, _, said = cli("learn", run, tmp_path / "new", "--out", tmp_path / "out")
    assert code == 2 and "maple tree" in said and "maple_tree" in said and not (tmp_path / "out").exists()


def test_a_class_that_no_client_held_can_be_taught(lab):
    few = {"federation.rounds": 1, "federation.clients_per_round": 1, "federation.class_share": 0.5}
    model = load_model(execute_and_calibrate(lab.prepare("fed-ncm", **few)))
    label = model.never_held[-1]
    name, images = model.shape.class_names[label], pictures(label, 8)
    taught, (progress,) = learn(model, {name: images[:5]})
    assert progress.is_new and taught.classes.count(name) == 1
    assert name not in model.predict(images[5:]) and taught.predict(images[5:]) == [name] * 3


def test_a_method_that_cannot_grow_says_so(lab, cli, tmp_path):
    few = {"federation.base_rounds": 1, "federation.rounds": 1, "split.few_shot_tasks": 1}
    directory = lab.prepare("fed-l2p", **few).execute()
    code, _, said = cli("learn", directory, photos(tmp_path / "pink", 6, 2), "--out", tmp_path / "out")
    assert code == 2 and "fed-l2p cannot grow" in said and not (tmp_path / "out").exists()


def test_a_damaged_image_stops_it_unless_it_may_be_skipped(run, cli, tmp_path):
    folder, out = photos(tmp_path / "pink", 6, 2), tmp_path / "out"
    (folder / "torn.png").write_bytes(b"no image")
    code, _, said = cli("learn", run, folder, "--out", out)
    assert code == 2 and "torn.png" in said and not out.exists()
    assert cli("learn", run, folder, "--out", out, "--skip-unreadable")[0] == 0
    assert load_model(out).state["counts"][-1] == 2
    for taken in (out, out / "inner"):
        before = contents(out)
        assert cli("learn", out, folder, "--out", taken, "--skip-unreadable")[0] == 2 and contents(out) == before


def test_a_phones_heic_photos_are_taught_and_recognised(run, cli, tmp_path):
    (tmp_path / "pink").mkdir()
    *shots, test = [tmp_path / "pink" / f"IMG_{index}.HEIC" for index in range(5)] + [tmp_path / "new.heic"]
    for path, pixels in zip([*shots, test], pictures(6, 6), strict=True):
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(path)
    assert "'pink' from 5 images" in cli("learn", run, tmp_path / "pink", "--out", tmp_path / "out")[2]
    assert cli("predict", tmp_path / "out", test)[:2] == (0, f"path,class\n{test},pink\n")


def test_a_deep_image_that_would_turn_black_is_not_taught(run, cli, tmp_path):
    Image.fromarray(np.arange(32 * 32, dtype=np.uint16).reshape(32, 32)).save(tmp_path / "deep.png")
    code, _, said = cli("learn", run, tmp_path / "deep.png", "--name", "deep", "--out", tmp_path / "out")
    assert code == 2 and "deep.png has more than 8 bits" in said and not (tmp_path / "out").exists()


def sizes(source, name=None):
    return {label: len(paths) for label, paths in find_lesson(source, name).items()}


def test_layouts_of_a_lesson(tmp_path, monkeypatch):
    new = tmp_path / "new"
    dent, scratch = photos(new / "dent", 0, 2), photos(new / "scratch", 1, 3)
    (dent / "notes.txt").write_text("taken on Monday")
    assert sizes(new) == {"dent": 2, "scratch": 3} and sizes(dent) == {"dent": 2}
    assert sizes(new, "defect") == {"defect": 5} and sizes(dent / "0-0.png", "dent") == {"dent": 1}
    monkeypatch.chdir(scratch)
    assert sizes(type(new)(".")) == {"scratch": 3}

    shutil.copytree(dent, tmp_path / "wrapper" / "dent")
    assert sizes(tmp_path / "wrapper") == {"dent": 2}
    photos(tmp_path / "split" / "train" / "dent", 0, 3)
    photos(tmp_path / "split" / "test" / "dent", 0, 1)
    assert sizes(tmp_path / "split") == {"dent": 3}
    with zipfile.ZipFile(tmp_path / "rust.zip", "w") as archive:
        archive.write(dent / "0-0.png", "a.png")
    assert sizes(tmp_path / "rust.zip") == {"rust": 1}

    manifest = tmp_path / "list.csv"
    manifest.write_text("Path;Label;Split;Task\nnew/dent/0-0.png;dent;train;3\n\nnew/dent/0-1.png;dent;test;3\n")
    assert sizes(manifest) == {"dent": 1}
    (scratch / "labels.csv").write_text("file_name,label\n1-0.png,deep\n1-1.png,deep\n1-2.png,fine\n")
    assert sizes(scratch) == {"deep": 2, "fine": 1}


def test_lessons_that_are_refused(tmp_path):
    mixed = photos(tmp_path / "mixed", 0, 3)
    photos(mixed / "old", 0, 1)
    (tmp_path / "empty").mkdir()
    for source, name, cause in [
        (tmp_path / "absent", None, "not a file or a folder"),
        (tmp_path / "empty", None, "no image to learn from"),
        (mixed, None, "classes are not clear"),
        (mixed / "0-0.png", None, "--name"),
        (mixed, " ", "is empty"),
        (mixed, "a\nb", "control character"),
    ]:
        with pytest.raises(UserError, match=cause):
            find_lesson(source, name)


def test_names_meet_the_models_own():
    known = ["hex bolt", "a", "x-ray", "X_Ray"]
    given = {"Hex_Bolt": ["1"], "hex bolt": ["2"], "A": ["3"], "X_Ray": ["4"]}
    assert with_known_spellings(given, known) == {"hex bolt": ["1", "2"], "A": ["3"], "X_Ray": ["4"]}
    for name, cause in (("xray", "could be"), ("Unknown", "cannot be named")):
        with pytest.raises(UserError, match=cause):
            with_known_spellings({name: ["1"]}, known)
