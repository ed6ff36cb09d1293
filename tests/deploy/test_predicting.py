"""`ffscil.load_model` and `ffscil predict`."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import ffscil
import toy
from ffscil.deploy.answers import answer_rows, ranked
from ffscil.deploy.inputs import checked_pixels, pixels_of
from ffscil.images.decoding import PixelRange, decode
from ffscil.method import image_tensor
from ffscil.methods.shared.prototypes import cosines

NAMES = ["=1+1", 'a, "b"', "c", "d", "e", "unknown"]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A calibrated run, with awkward class names, and its data."""
    root = tmp_path_factory.mktemp("named")
    data = toy.write_folders(root / "data", NAMES, test=2)
    settings = toy.settings_for("fed-ncm", **{"federation.class_share": 1.0})
    return ffscil.run("fed-ncm", "demo", dataset="folder", data=data, results=root, settings=settings), data


@pytest.fixture
def run_copy(named, tmp_path):
    return shutil.copytree(named[0], tmp_path / "run")


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def edit_provenance(run, **changes):
    record = json.loads((run / "record.json").read_text())
    record["provenance"] = {key: value for key, value in (record["provenance"] | changes).items() if value is not None}
    (run / "record.json").write_text(json.dumps(record))


def test_paths_pillow_images_and_arrays_get_the_same_scores_in_any_batch(named):
    model, paths = ffscil.load_model(named[0]), sorted(named[1].glob("test/*/*"))
    assert model.classes == NAMES
    assert model.predict(paths) == [path.parent.name for path in paths]
    pictures = [Image.open(path) for path in paths]
    arrays, scores = np.stack(pictures), model.scores(paths)
    for images in (map(str, paths), pictures, arrays, list(arrays), arrays / 255, arrays.astype(int), arrays * 1.0):
        assert model.scores(images, batch_size=5) == pytest.approx(scores, abs=1e-4)
    for one in (paths[0], str(paths[0]), pictures[0], arrays[0], torch.from_numpy(arrays[0])):
        assert model.predict(one) == [NAMES[0]]
    assert model.predict([]) == [] and model.scores([]).shape == (0, len(NAMES))


@pytest.mark.parametrize(
    ("shape", "dtype", "pixel_range"),
    [
        ((40, 50), "u1", None),
        ((50, 40, 4), "u1", None),
        ((40, 50), "u2", None),
        ((40, 50), "u2", PixelRange(10, 200)),
        ((40, 50), "f4", PixelRange(10, 200)),
        ((40, 50, 3), "u1", PixelRange(10, 200)),
    ],
)
def test_an_image_in_memory_gives_the_pixels_of_its_file(tmp_path, shape, dtype, pixel_range):
    highest = 65535 if (dtype, pixel_range) == ("u2", None) else 255
    values = np.random.default_rng(0).integers(0, highest, shape).astype(dtype)
    Image.fromarray(values).save(path := tmp_path / "image.tif")
    for image in (values, Image.open(path)):
        assert np.array_equal(pixels_of(image, 32, pixel_range), decode(path, 32, pixel_range))


@pytest.mark.parametrize(
    ("dtype", "highest", "pixel_range", "is_refused"),
    [
        ("u2", 4095, None, True),
        ("f4", 1, None, True),
        ("u2", 4095, PixelRange(0, 65535), False),
        ("u2", 65535, None, False),
        ("u2", 0, None, False),
        ("u1", 9, None, False),
    ],
)
def test_only_an_image_that_its_depth_turns_black_is_refused(tmp_path, dtype, highest, pixel_range, is_refused):
    Image.fromarray(np.linspace(0, highest, 32 * 32).reshape(32, 32).astype(dtype)).save(path := tmp_path / "a.tif")
    for image in (path, Image.open(path)):
        if is_refused:
            with pytest.raises(ffscil.UserError, match="more than 8 bits"):
                checked_pixels(image, 32, pixel_range)
        else:
            assert np.array_equal(checked_pixels(image, 32, pixel_range), decode(path, 32, pixel_range))


def test_a_pillow_image_is_turned_upright_and_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    toy.picture((99, 99, 99), np.random.default_rng(0)).resize((40, 32)).save(path := tmp_path / "a.jpg", exif=exif)
    image = Image.open(path)
    assert np.array_equal(pixels_of(image, 32, None), decode(path, 32)) and image.size == (40, 32)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((3, 32, 32), np.uint8), "channels last"),
        (np.zeros((0, 32, 3), np.uint8), "is no image"),
        (np.full((32, 32, 3), -1.5), "not normalised"),
        (np.full((32, 32, 3), np.nan), "not normalised"),
        (None, "NoneType is no image"),
        (".", "is a folder"),
        ("gone.png", "gone.png"),
    ],
)
def test_what_is_no_image_is_refused_with_the_cause(image, cause):
    with pytest.raises(ffscil.UserError, match=cause):
        pixels_of(image, 32, None)


def test_folders_are_searched_in_order_and_what_is_passed_over_is_named(named, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("@in/b/deep", "@in/empty", "@in/.hidden"):
        (tmp_path / folder).mkdir(parents=True)
    for name, target in (("c", "@in/b/deep/X.PNG"), ("=1+1", "@in/a"), ("e", "@in/.hidden/x.png"), ("d", "d.png")):
        shutil.copy(named[1] / "test" / name / "test0.png", target)
    (tmp_path / "@in/notes.txt").write_text("not an image")
    expected = "path,class\nd.png,d\n'@in/a,'=1+1\n'@in/b/deep/X.PNG,c\n"
    code, out, err = cli("predict", named[0], "d.png", "@in")
    assert (code, out) == (0, expected) and "notes.txt (not an image)" in err and "empty (holds no image)" in err

    (tmp_path / "@in/cut.jpg").write_bytes(b"\xff\xd8\xff")
    code, out, err = cli("predict", named[0], "d.png", "@in")
    assert (code, out) == (2, "") and "cut.jpg" in err and "--skip-unreadable" in err
    code, out, err = cli("predict", named[0], "d.png", "@in", "--skip-unreadable")
    assert (code, out) == (0, expected) and "cut.jpg (unreadable" in err
    for words, cause in ((["@in/empty"], "Found no image"), (["@in/cut.jpg", "--skip-unreadable"], "None of the")):
        code, out, err = cli("predict", named[0], *words)
        assert (code, out) == (2, "") and cause in err


def test_top_ranks_the_classes_by_their_calibrated_confidences(named, cli):
    model, paths = ffscil.load_model(named[0]), sorted(named[1].glob("test/*/*"))
    expected = torch.from_numpy(model.scores(paths) / model.calibration.temperature).softmax(1).sort(descending=True)
    code, out, err = cli("predict", named[0], *paths, "--top", 99)
    assert code == 0 and "not calibrated" not in err
    header, *rows = csv.reader(io.StringIO(out))
    assert header[:5] == ["path", "class", "confidence", "class_2", "confidence_2"] and header[-1] == "confidence_6"
    assert [[name.lstrip("'") for name in row[1:5:2]] for row in rows] == [
        [NAMES[label] for label in labels] for labels in torch.from_numpy(model.scores(paths)).topk(2).indices
    ]
    assert np.array([row[2::2] for row in rows], float) == pytest.approx(expected.values.numpy(), abs=1e-3)


def test_a_class_that_no_client_held_is_never_listed():
    scores = np.array([[1.0, -np.inf, 2.0]])
    answers = ranked("abc", scores, np.array([[0.25, 0, 0.75]]), np.array([True]), 3)
    assert answer_rows(["x"], answers, "abc", 3, True) == [
        ["path", "class", "confidence", "class_2", "confidence_2", "nearest"],
        ["x", "unknown", "0.7500", "a", "0.2500", "c"],
    ]


def test_unknown_is_told_from_a_class_of_that_name(named, cli, tmp_path):
    toy.picture(toy.COLOURS[6], np.random.default_rng(1)).save(strange := tmp_path / "strange.png")
    code, out, err = cli("predict", named[0], strange, named[1] / "train/unknown", named[1] / "train/c", "--unknown")
    first, *others = ((row["class"], row["rejected"]) for row in table(out))
    assert code == 0 and "itself named unknown" in err and first == ("unknown", "yes")
    assert others[:8].count(("unknown", "no")) >= 6 and others[8:].count(("c", "no")) >= 6


def test_the_rejected_share_can_be_chosen(named, cli):
    def rejected(share):
        out = cli("predict", named[0], named[1] / "test", "--reject", share)[1]
        return sum(row["rejected"] == "yes" for row in table(out))

    assert rejected(0.01) <= 3 and rejected(0.99) >= 9
    code, _, err = cli("predict", named[0], named[1] / "test", "--reject", 5)
    assert code == 2 and "between 0 and 1" in err


@pytest.mark.parametrize("content", [None, "{"])
def test_a_run_without_a_whole_calibration_predicts_and_says_what_unknown_needs(named, run_copy, cli, content):
    (run_copy / "calibration.json").unlink()
    if content:
        (run_copy / "calibration.json").write_text(content)
    image = named[1] / "test/c/test0.png"
    code, out, err = cli("predict", run_copy, image, "--top", 1)
    assert code == 0 and table(out)[0]["class"] == "c" and "not calibrated" in err
    assert ("calibration.json is damaged" in err) == bool(content)
    code, out, err = cli("predict", run_copy, image, "--unknown")
    assert (code, out) == (2, "") and "--unknown needs a calibration" in err and "the run's command" in err


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({}, 0, ""),  # only the positions differ
        ({"checkpoint_hash": "other"}, 2, "differ from those of this run"),
        ({"checkpoint_hash": None}, 2, "differ from those of this run"),
        ({"checkpoint_hash": None, "processor": "another"}, 0, "another processor"),
    ],
)
def test_a_run_is_not_refused_for_another_processors_rounding(named, run_copy, cli, changes, code, said):
    edit_provenance(run_copy, weights_hash="rounded otherwise", **changes)
    found, out, err = cli("predict", run_copy, named[1] / "test/c/test0.png")
    assert found == code and said in err and bool(err) == bool(said) and out.endswith(",c\n") == (code == 0)


def test_on_another_processor_a_weights_file_is_known_by_its_content(lab, cli, tmp_path):
    weights = lab.untrained("fed-ncm").method.backbone.model.state_dict()
    save_file(weights, path := tmp_path / "vit.safetensors")
    run = lab.prepare("fed-ncm", tmp_path, **{"backbone.weights": str(path)}).execute()
    edit_provenance(run, weights_hash="rounded otherwise", checkpoint_hash=None, processor="another")
    assert cli("predict", run, lab.data / "test/class2/test0.png")[::2] == (0, "")
    save_file(weights | {"cls_token": weights["cls_token"] + 1}, path)
    code, _, err = cli("predict", run, lab.data / "test/class2/test0.png")
    assert code == 2 and "differ from those of this run" in err


def test_a_pipe_gets_utf8_whatever_the_systems_encoding(named, tmp_path):
    shutil.copy(named[1] / "test/c/test0.png", tmp_path / "青柠é.png")
    command = [sys.executable, "-m", "ffscil", "predict", named[0], "青柠é.png"]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.stdout.decode("utf-8").splitlines() == ["path,class", "青柠é.png,c"], done.stderr


PIXELS = np.stack([toy.picture(colour, np.random.default_rng(1)) for colour in toy.COLOURS])


@pytest.mark.parametrize("method", ["fed-ncm", "fed-ncm-cnn", "fed-ncm-lora"])
def test_the_features_are_those_that_the_model_classifies(lab, method):
    model = ffscil.load_model(lab.trace(method, **{"federation.class_share": 1.0}).directory)
    features = model.features(PIXELS, batch_size=3)
    scores = 10 * cosines(torch.from_numpy(features), model.state["means"])
    assert model.has_own_features and scores.numpy() == pytest.approx(model.scores(PIXELS), abs=1e-4)
    assert model.features([]).shape == (0, features.shape[1])


PLUGIN = """\
from ffscil.method import MethodInfo, Upload
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo("mine")

    def {}:
        return {}
"""


@pytest.mark.parametrize(
    ("step", "result", "factor"),
    [
        ("embed(self, tensors, images)", "len(tensors['means']) * self.backbone.features(images)", 8),
        ("describe_upload(self, phase)", "Upload(features=lambda _, images: 3 * self.backbone.features(images))", 3),
        ("describe_upload(self, phase)", "None", 1),
    ],
)
def test_a_plugins_features_are_those_that_it_names_or_else_the_backbones(lab, tmp_path, step, result, factor):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN.format(step, result))
    run = ffscil.run(
        "mine", "demo", dataset="folder", data=lab.data, results=tmp_path, settings=toy.SETTINGS, plugins=[plugin]
    )
    model = ffscil.load_model(run, plugins=[plugin])
    plain = model.backbone.features(image_tensor(PIXELS, model.compute.device)).numpy()
    assert model.features(PIXELS) == pytest.approx(factor * plain) and model.has_own_features == (factor != 1)


def test_a_mistyped_path_is_refused_before_torch_is_imported(named):
    code = (
        "import sys, ffscil; from ffscil.cli.main import main; ffscil.load_model; assert 'numpy' not in sys.modules\n"
        "print(main(['predict', 'gone', 'x']), main(['predict', sys.argv[1], 'gone']), "
        "main(['pack', 'gone', '--out', 'x']), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, named[0]], capture_output=True, text=True)
    assert done.stdout == "2 2 2 False\n", done.stderr
