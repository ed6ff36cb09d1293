"""`ffscil pack`, the packed format, and its ONNX form."""

import ast
import csv
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import ffscil
import toy
from ffscil import registry
from ffscil.backbones import loading
from ffscil.backbones.blueprints import Blueprint, SavedBackbone
from ffscil.cli import models
from ffscil.deploy import pack
from ffscil.deploy.calibration_run import execute_and_calibrate
from ffscil.deploy.card import model_card
from ffscil.deploy.description import Lesson
from ffscil.deploy.predict_onnx import OnnxModel
from ffscil.deploy.release import image_tensors
from ffscil.io.files import hash_json
from ffscil.io.locks import file_lock
from ffscil.plan import plan_run
from ffscil.registry import built_in_methods, find_method
from ffscil.settings import BackboneSettings
from ffscil.sites.roster import ROSTER_FILE
from ffscil.tasks import Shape
from paths import ROOT, TESTS
from released import networks  # noqa: F401 (the import registers the networks)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FIXTURE = TESTS / "packed" / "format-1"
RELEASED = TESTS / "released" / "stored"
RELEASED_WEIGHTS = {"backbone.weights": "vit.safetensors", "backbone.cnn_weights": "cnn.safetensors"}
PIXELS = np.stack([toy.picture(colour, np.random.default_rng(1)) for colour in toy.COLOURS])
ONE_BLOCK = {"model_type": "vit", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ONE_BLOCK |= {"patch_size": 8, "intermediate_size": 32, "hidden_act": "relu", "layer_norm_eps": 0.01}


def one_block_vit(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(ONE_BLOCK | changes))
    return {"backbone.name": str(folder), "backbone.size": 24}


@pytest.fixture
def packed(tmp_path):
    return shutil.copytree(FIXTURE / "model", tmp_path / "model")


def finished_run(name, lab, folder):
    """The last release's run where it left one, which saves training."""
    for stored in RELEASED.glob(f"finished/{name}_*"):
        run = shutil.copytree(stored, folder / "run")
        (run / "local-paths.json").write_text(json.dumps({k: str(RELEASED / v) for k, v in RELEASED_WEIGHTS.items()}))
        return run
    return lab.prepare(name, folder, **{"federation.base_rounds": 1, "federation.rounds": 1}).execute()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds_no_path(folder, *more):
    roots = [os.fsencode(root) for root in (ROOT, sys.prefix, *more)]
    assert not [name for name, content in files_in(folder).items() if any(root in content for root in roots)]


def training_images(lab):
    """The pixels of the lab's training images, and of those of the first release's runs."""
    with zipfile.ZipFile(RELEASED / "images.zip") as archive:
        files = [io.BytesIO(archive.read(name)) for name in archive.namelist() if name.endswith(".png")]
    return np.stack(
        [Image.open(file).convert("RGB").resize((32, 32)) for file in [*files, *lab.data.glob("train/*/*")]]
    )


def tensors_with_images(folder, images):
    """Those that have an image's shape, or whose rows correlate with an image in either order of its axes."""

    def standardised(rows):
        rows = rows.reshape(-1, images[0].size).astype(float)
        rows -= rows.mean(1, keepdims=True)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)

    known = np.concatenate([standardised(images), standardised(images.transpose(0, 3, 1, 2))])
    found = set(image_tensors(ffscil.load_model(folder)))
    for name, values in load_file(folder / "state.safetensors").items():
        is_whole = values.size and values.size % images[0].size == 0
        if is_whole and np.abs(standardised(values) @ known.T).max() > 0.5:
            found.add(name)
    return found


@pytest.mark.parametrize("name", built_in_methods())
def test_a_moved_pack_gives_its_runs_scores_from_its_own_files_alone_and_holds_no_image(
    lab, cli, tmp_path, monkeypatch, name
):
    run = finished_run(name, lab, tmp_path / "results")
    original = ffscil.load_model(run)
    assert cli("pack", run, "--out", tmp_path / "new" / "model")[:2] == (0, f"{tmp_path / 'new' / 'model'}\n")
    shutil.rmtree(tmp_path / "results")
    moved = (tmp_path / "new" / "model").rename(tmp_path / "moved")
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FFSCIL_FEATURE_CACHE_MB", "10")
    for reader in ("vit_source", "read_weights", "hub_weight_files"):
        monkeypatch.setattr(loading, reader, None)
    model = ffscil.load_model(moved)
    assert np.array_equal(model.scores(PIXELS), original.scores(PIXELS)) and not (tmp_path / "cache").exists()
    assert np.array_equal(model.features(PIXELS), original.features(PIXELS))
    assert model.description == original.description
    assert model.calibration == (original.calibration and original.calibration.for_release())
    assert not tensors_with_images(moved, training_images(lab))
    assert model.method.for_release(model.state).keys() == model.state.keys()  # so it can be packed again
    assert sorted(files_in(moved)) == ["README.md", "backbone.safetensors", "model.json", "state.safetensors"]
    assert_holds_no_path(moved, tmp_path)


@pytest.mark.parametrize(("name", "tensor"), [("lga", "monitor/images"), ("target", "pool")])
def test_packing_an_old_pack_again_removes_its_images(lab, cli, tmp_path, monkeypatch, name, tensor):
    model, images = ffscil.load_model(finished_run(name, lab, tmp_path)), training_images(lab)
    rebuilt = torch.from_numpy(images[:3]).permute(0, 3, 1, 2) / 255
    with monkeypatch.context() as patch:
        patch.setattr(pack, "released", lambda model: model)
        pack.write_pack(model.changed(model.state | {tensor: rebuilt}, None), tmp_path / "old")
    assert tensor in tensors_with_images(tmp_path / "old", images)
    assert cli("pack", tmp_path / "old", "--out", tmp_path / "new")[0] == 0
    assert not tensors_with_images(tmp_path / "new", images)
    assert np.array_equal(ffscil.load_model(tmp_path / "new").scores(PIXELS), model.scores(PIXELS))


@pytest.mark.parametrize(
    ("shape", "dtype", "is_image"),
    [
        ((5, 3, 32, 32), torch.float32, True),
        ((20, 20, 3), torch.float32, True),
        ((5, 32, 32), torch.float32, True),
        ((5, 3 * 32 * 32), torch.float16, True),
        ((900,), torch.uint8, True),
        ((8, 64), torch.float32, False),
        ((8, 64, 64), torch.float32, False),
        ((16, 3, 3, 3), torch.float32, False),
        ((), torch.int32, False),
    ],
)
def test_which_tensors_are_taken_for_images(shape, dtype, is_image):
    model = ffscil.load_model(FIXTURE / "model")
    assert bool(image_tensors(model.changed({"kept": torch.zeros(shape, dtype=dtype)}, None))) == is_image


HOARDER = """\
import torch
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm_lora import FedNCMLora

class Hoarder(FedNCMLora):
    info = MethodInfo("hoarder", defaults=DEFAULTS)

    def end_task(self, state, task):
        return super().end_task(state, task) | {"memory": torch.ones(SHAPE)}
"""


@pytest.fixture
def hoarder(lab, tmp_path):
    """Trains a plug-in that keeps a tensor of the given shape. It gives the run, and a way to add code and reload."""

    def trained(shape):
        defaults = plan_run("fed-ncm-lora", "demo").method_settings
        source = HOARDER.replace("SHAPE", str(shape)).replace("DEFAULTS", repr(dict(defaults)))

        def edit(more=""):
            path = Path(tempfile.mkdtemp(dir=tmp_path)) / "hoarder.py"
            path.write_text(source + more)
            registry._plugins.clear()
            registry.load_plugins([path])

        edit()
        return execute_and_calibrate(lab.prepare("hoarder", tmp_path, **{"federation.base_rounds": 1})), edit

    return trained


def keeping(condition):
    return f"\n    def for_release(self, state):\n        return {{k: v for k, v in state.items() if {condition}}}\n"


def test_a_plugin_that_keeps_images_is_packed_only_once_it_says_what_to_release(hoarder, cli, tmp_path):
    (run, edit), out = hoarder((2, 3, 32, 32)), tmp_path / "model"
    code, _, err = cli("pack", run, "--out", out)
    assert code == 2 and "may hold images, in memory" in err and "for_release" in err and not out.exists()
    edit(keeping("k != 'memory'").replace("k: v", "k: v * (k != 'means')"))
    code, _, err = cli("pack", run, "--out", out)
    assert code == 2 and "change under its `for_release`" in err and not out.exists()

    edit(keeping("True"))
    assert "may be images: memory" in cli("pack", run, "--out", tmp_path / "whole")[2]
    assert "may be images: memory" in (tmp_path / "whole" / "README.md").read_text()
    edit(keeping("k != 'memory'"))
    code, _, err = cli("pack", run, "--out", out)
    assert code == 0 and "memory" not in err and "memory" not in load_file(out / "state.safetensors")


def test_a_plugins_other_state_is_named_and_an_edit_that_changes_its_answers_is_refused(hoarder, cli, tmp_path):
    (run, edit), out = hoarder((40, 64)), tmp_path / "model"
    code, _, err = cli("pack", run, "--out", out)
    card = (out / "README.md").read_text()
    assert code == 0 and "memory" in err and "memory" in card and "holds no image" not in card
    edit("# a remark\n")
    assert np.array_equal(ffscil.load_model(out).scores(PIXELS), ffscil.load_model(run).scores(PIXELS))
    edit("\n    def predict(self, *given):\n        return -super().predict(*given)\n")
    for folder in (run, out):
        with pytest.raises(ffscil.UserError, match="now gives other scores"):
            ffscil.load_model(folder)


def test_only_real_sites_noise_gives_a_pack_its_guarantee(lab, cli, tmp_path):
    run = lab.prepare("fed-ncm", tmp_path, **{"privacy.epsilon": 8.0, "federation.class_share": 1.0}).execute()
    code, _, err = cli("pack", run, "--out", tmp_path / "simulated")
    files = files_in(tmp_path / "simulated")
    assert code == 0 and "no privacy guarantee" in err and b"no privacy guarantee" in files["README.md"]
    assert any("protects" in note for note in ffscil.load_model(run).description.origin.notes)
    assert not [name for name, content in files.items() if b"protects" in content]

    (run / ROSTER_FILE).write_text("{}")
    code, _, err = cli("pack", run, "--out", tmp_path / "real")
    card = (tmp_path / "real" / "README.md").read_text()
    assert "no privacy guarantee" not in err + card and "protects" in card and "| not recorded |" in card


@pytest.mark.parametrize(
    ("note", "is_secret"),
    [("The counts of right answers on the sites' test images have no noise", True), ("It keeps no secret", False)],
)
def test_an_old_pack_keeps_only_a_true_guarantee(packed, cli, tmp_path, note, is_secret):
    stored = json.loads((packed / "model.json").read_text())
    stored["content"]["model"]["settings"]["privacy.epsilon"] = 8.0
    stored["content"]["model"]["origin"]["notes"] = [f"privacy.epsilon protects each training image. {note}"]
    (packed / "model.json").write_text(json.dumps(stored | {"checksum": hash_json(stored["content"])}))
    assert cli("pack", packed, "--out", tmp_path / "new")[0] == 0
    card = (tmp_path / "new" / "README.md").read_text()
    assert ("protects" in card, "no privacy guarantee" in card) == (is_secret, not is_secret)


@pytest.mark.parametrize("changes", [{}, {"model_type": "dinov2_with_registers", "use_swiglu_ffn": True}])
def test_a_network_of_the_users_own_is_built_again_from_its_blueprint(tmp_path, changes):
    name = one_block_vit(tmp_path / "vit", **changes)["backbone.name"]
    settings = BackboneSettings(name=name, weights="random", size=24, test_crop=0.8)
    original, saved = (
        loading.load_backbone("vit", settings, 32, loading.CPU),
        loading.read_backbone("vit", settings, 32),
    )
    blueprint = Blueprint.model_validate_json(saved.blueprint.model_dump_json())
    rebuilt = loading.build_backbone(SavedBackbone(blueprint, saved.tensors), loading.CPU)
    images = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    assert rebuilt.signature == original.signature and torch.equal(rebuilt(images), original(images))


def test_the_stored_pack_of_format_1_answers_as_it_did(cli, monkeypatch):
    monkeypatch.chdir(FIXTURE)
    code, out, err = cli("predict", "model", "images", "--top", 2, "--unknown")
    assert code == 0, err
    assert_same_answers(out, Path("answers.csv").read_text())


def assert_same_answers(found, expected):
    rows = [list(csv.DictReader(io.StringIO(text))) for text in (found, expected)]
    assert found.partition("\n")[0] == expected.partition("\n")[0] and rows[0]
    for now, then in zip(*rows, strict=True):
        for column, value in then.items():
            if column.startswith("confidence"):
                assert float(now[column]) == pytest.approx(float(value), abs=2e-3)
            else:
                assert now[column] == value


def test_a_pack_can_be_packed_again_and_loses_nothing(packed, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert cli("pack", packed, "--out", tmp_path / "empty")[0] == 0
    before, after = ffscil.load_model(packed), ffscil.load_model(tmp_path / "empty")
    assert (after.description, after.calibration) == (before.description, before.calibration.for_release())
    assert after.answers(PIXELS, top=3, unknown=True) == before.answers(PIXELS, top=3, unknown=True)
    assert np.array_equal(after.scores(PIXELS), before.scores(PIXELS))


@pytest.mark.parametrize("out", ["model", "model/README.md", ".", "model/README.md/inside"])
def test_packing_replaces_nothing(packed, cli, tmp_path, out):
    before = files_in(tmp_path)
    code, _, err = cli("pack", packed, "--out", tmp_path / out)
    assert code == 2 and "--out" in err and files_in(tmp_path) == before


@pytest.mark.parametrize("failing", ["state.safetensors", "model.json", "README.md"])
def test_a_full_disk_leaves_no_part_of_a_pack(packed, cli, tmp_path, monkeypatch, failing):
    def write(path, content, real=pack.write_atomic):
        if path.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, content)

    monkeypatch.setattr(pack, "write_atomic", write)
    code, _, err = cli("pack", packed, "--out", tmp_path / "new")
    assert code == 2 and "No space left" in err and list(tmp_path.iterdir()) == [packed]


KILLED_WHILE_PACKING = """\
import os, signal, sys
from ffscil.cli.main import main
from ffscil.deploy import pack
pack.model_card = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main(sys.argv[1:])
"""


def test_the_next_pack_removes_what_a_killed_one_left_and_spares_a_live_one(packed, cli, tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_PACKING, "pack", packed, "--out", tmp_path / "new"])
    assert done.returncode == -signal.SIGTERM and list(tmp_path.glob(".*/*/backbone.safetensors"))
    (tmp_path / ".ffscil-0123abcd.part").mkdir()  # from before drafts had locks
    (tmp_path / ".ffscil-my-notes.part").mkdir()
    with file_lock(tmp_path / ".ffscil-11111111.part" / pack.DRAFT_LOCK):
        assert cli("pack", packed, "--out", tmp_path / "new")[0] == 0
    assert sorted(os.listdir(tmp_path)) == [".ffscil-11111111.part", ".ffscil-my-notes.part", "model", "new"]


def test_the_card_names_the_file_of_a_large_graphs_weights():
    model = ffscil.load_model(FIXTURE / "model")
    assert "`model.onnx` and `model.onnx.data`" in model_card(model, 1, ["model.onnx", "model.onnx.data"])
    assert "model.onnx.data" not in model_card(model, 1, ["model.onnx"]) and "onnx" not in model_card(model, 1, [])


@pytest.mark.parametrize("name", ["model.json", "state.safetensors", "backbone.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "changed"])
def test_a_damaged_file_is_named(packed, name, damage):
    content = (packed / name).read_bytes()
    at = content.rindex(b"backbone.safetensors") if name == "model.json" else len(content) - 1
    changed = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
    (packed / name).unlink()
    if damage != "missing":
        (packed / name).write_bytes({"empty": b"", "cut": content[:-9], "changed": changed}[damage])
    with pytest.raises(ffscil.UserError, match=f"is damaged: {name}"):
        ffscil.load_model(packed)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored.update(format_version=2), "format 2, from a newer ffscil"),
        (lambda stored: stored["content"]["model"].update(method_version=999), "newer version of fed-calib"),
        (lambda stored: stored["content"]["model"].update(method="later"), "upgrade ffscil"),
        (lambda stored: stored["content"]["model"].update(method="mine", plugin_source="1"), "is a plug-in"),
        (lambda stored: stored["content"]["backbone"]["layout"].update(later=1), "backbone.layout.later"),
    ],
)
def test_a_pack_from_a_newer_or_other_ffscil_says_so(packed, change, cause):
    stored = json.loads((packed / "model.json").read_text())
    change(stored)
    (packed / "model.json").write_text(json.dumps(stored | {"checksum": hash_json(stored["content"])}))
    with pytest.raises(ffscil.UserError, match=cause):
        ffscil.load_model(packed)


def test_names_stay_text_in_the_card(packed, tmp_path):
    model = ffscil.load_model(packed)
    name, shown = "<b>a|b</b>\n# [c](d)", r"\<b\>a\|b\</b\> \# \[c\](d)"
    shape = Shape(**vars(model.shape) | {"class_names": [name, *model.classes[1:]]})
    changed = model.changed(model.state, model.calibration, shape=shape, lessons=[Lesson(images={name: 5})])
    pack.write_pack(changed, tmp_path / "new")
    card = (tmp_path / "new" / "README.md").read_text()
    assert f"| 0 | {shown} | in the base task |" in card and f"5 of {shown}" in card and "<b>" not in card
    assert ffscil.load_model(tmp_path / "new").classes[0] == name


def test_onnx_without_its_packages_names_the_extra(packed, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: None)
    code, _, err = cli("pack", packed, "--out", tmp_path / "new", "--onnx")
    assert code == 2 and "ffscil[onnx]" in err and not (tmp_path / "new").exists()


WITHOUT_TORCH = (
    "import runpy, sys, os; sys.modules.update(torch=None, timm=None, ffscil=None, pydantic=None)\n"
    "sys.argv.pop(0); sys.path.insert(0, os.path.dirname(sys.argv[0]))\n"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_the_onnx_form_gives_the_same_answers_without_torch(lab, cli, tmp_path):
    settings = one_block_vit(tmp_path / "vit") | {"precision": "bf16", "federation.base_rounds": 1}
    run = execute_and_calibrate(lab.prepare("fed-calib-lora", tmp_path, **settings))
    assert cli("pack", run, "--out", tmp_path / "new", "--onnx")[0] == 0
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    assert_holds_no_path(moved, tmp_path)
    patch_weights = load_file(moved / "backbone.safetensors")["patch_embed.proj.weight"]
    assert (moved / "model.onnx").read_bytes().count(patch_weights.tobytes()) == 1  # though several passes use them
    for script in moved.rglob("*.py"):
        ast.parse(script.read_text(encoding="utf-8"), feature_version=(3, 10))
    words = [shutil.copytree(lab.data / "test", tmp_path / "青柠"), "--top", "2", "--reject", "0.5"]
    command = [sys.executable, "-c", WITHOUT_TORCH, moved / "predict_onnx.py", *words]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert (done.returncode, done.stderr) == (0, "") and ",unknown," in done.stdout and ",class1," in done.stdout
    assert_same_answers(done.stdout, cli("predict", moved, *words)[1])


@pytest.mark.parametrize("name", ["fed-ncm-cnn", "fed-l2p"])
def test_a_cnn_and_a_method_that_sorts_its_prompts_have_onnx_forms(lab, tmp_path, name):
    settings = one_block_vit(tmp_path / "vit") | {"backbone.cnn_size": 24, "federation.class_share": 0.1}
    model = ffscil.load_model(lab.prepare(name, tmp_path, **settings, **{"federation.base_rounds": 1}).execute())
    pack.write_pack(model, tmp_path / "new", onnx=True)
    scores = OnnxModel(tmp_path / "new" / "model.onnx").outputs(PIXELS)["scores"]
    assert model.never_held and scores == pytest.approx(model.scores(PIXELS), abs=1e-3)


def test_a_method_that_cannot_be_exported_is_refused_and_nothing_is_written(packed, cli, tmp_path, monkeypatch):
    def predict(self, state, images, latest):
        return state["head"][:, 0] * images.float().mean((1, 2, 3))[:, None] * float(images.numpy().max())

    monkeypatch.setattr(find_method("fed-calib").load(), "predict", predict)
    code, _, err = cli("pack", packed, "--out", tmp_path / "new", "--onnx")
    assert code == 2 and "has no ONNX form" in err and "without --onnx" in err and list(tmp_path.iterdir()) == [packed]
