"""Class names as knowledge: the shared part, zero-shot CLIP, Fed-Calib's prior from names, and teaching by name."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import ffscil
import toy
from ffscil.errors import UserError
from ffscil.images.dataset import load_dataset
from ffscil.methods import fed_calib_names as calib
from ffscil.methods.fed_calib import FedCalib
from ffscil.methods.shared.names import is_meaningful, readable
from ffscil.registry import find_method, profiles
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.tasks import Shape, Task
from tiny_clip import clip_settings, named_lab, padded, write_open_clip

SETTINGS = calib.CalibNamesSettings(**find_method("fed-calib-names").info.defaults)


def test_a_name_is_read_as_words_and_one_without_any_is_meaningless():
    assert readable("001.Black_footed_Albatross") == "Black footed Albatross"
    assert readable("3.5 mm  jack") == "3.5 mm jack"
    assert all(map(is_meaningful, ["ox", "scratched lens", "class_room", "Type 2 crack", "猫"]))
    assert not any(map(is_meaningful, ["class_07", "Class7", "n01440764", "17", "B", "type-a", "label 3b", "_"]))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    return SimpleNamespace(
        model=write_open_clip(root / "clip"), settings=clip_settings(root / "clip"), lab=named_lab(root)
    )


def test_zero_shot_gives_open_clips_logits_and_sends_nothing(clip):
    trace = clip.lab.trace("zero-shot", **clip.settings)
    method, images = trace.method, trace.test_images()
    texts = padded([f"a photo of a {name}." for name in method.shape.class_names])
    expected, _ = clip.model.get_logits(method.backbone.preprocess(images), texts)
    torch.testing.assert_close(method.predict(trace.ended[-1], images, trace.tasks[-1]), expected, atol=1e-4, rtol=1e-4)
    assert trace.record.exchanges == []


def test_what_would_make_names_useless_is_refused_before_training(lab, clip):
    with pytest.raises(UserError, match=r"say nothing: class0.*fed-calib-names"):
        lab.untrained("zero-shot", **clip.settings)
    with pytest.raises(UserError, match=r"backbone\.normalise=checkpoint"):
        clip.lab.untrained("fedcap", **clip.settings, **{"backbone.normalise": "none"})
    file = f"{clip.settings['backbone.name']}/open_clip_model.safetensors"
    with pytest.raises(UserError, match="would not match"):
        clip.lab.untrained("fed-calib-names", **clip.settings | {"backbone.weights": file})


def test_a_direction_gives_clips_score_in_the_whitened_space():
    texts, projection, features = torch.randn(3, 4), torch.randn(4, 5), torch.randn(2, 5)
    whitening = torch.linalg.qr(torch.randn(5, 5))[0] * torch.tensor([1.0, 2, 3, 4, 5])
    found = features @ whitening @ calib.name_directions(texts, projection, whitening).T
    torch.testing.assert_close(found, features @ projection.T @ texts.T)


def test_directions_are_scaled_to_the_known_means_unless_they_explain_too_little():
    directions, known = torch.tensor([[1.0, 0], [-1, 0], [0, 5]]), torch.tensor([True, True, False])
    means = torch.tensor([[3.0, 1], [-1, 1], [9, 9]])
    assert calib.fitted_directions(directions, means, known).tolist() == [[2, 0], [-2, 0], [0, 10]]
    assert calib.fitted_directions(-directions, means, known) is None
    assert calib.fitted_directions(directions, means * torch.tensor([1, 9]), known) is None  # 8 of 172


def test_a_known_class_is_predicted_from_the_other_names_alone():
    # The kernel of the known names is ((1, 1), (1, 1)), and the ridge is 1.
    texts, residuals = torch.tensor([[1.0], [1], [2]]), torch.tensor([[6.0], [12], [99]])
    found = calib.from_similar_names(texts, residuals, torch.tensor([True, True, False]))
    torch.testing.assert_close(found, torch.tensor([[12 / 2], [6 / 2], [2 * 18 / 3]]))


def test_images_move_a_class_from_its_prior_mean():
    settings = SETTINGS.model_copy(update={"image_weight": 0.5, "base_share": 0.0})
    means, priors, errors = torch.full((3, 1), 7.0), torch.ones(3, 1), torch.tensor([[2.0], [-2]])
    # The prior's variance is 4, and an image's is 2 / 0.5, so the gains are 0, 1/2 and 3/4.
    found, variances = calib.named_means(means, torch.tensor([0, 1, 3]), priors, errors, torch.tensor(2.0), settings)
    torch.testing.assert_close([found[:, 0], variances], [torch.tensor([1, 4, 5.5]), torch.tensor([4.0, 2, 1])])


def test_a_doubtful_name_stands_or_falls_with_its_task():
    means, has_evidence = torch.tensor([[1.4], [0.3], [0.3], [0.0], [-9]]), torch.tensor([True] * 4 + [False])
    found = calib.agreeing(torch.ones(5, 1), means, has_evidence, [Task(0, 0, 2, 1), Task(1, 2, 5, 1)])
    assert found.tolist() == [True, True, False, False, True]  # the second has 0.48, and the third 0.25


def heads(names, texts_of):
    """Give the heads with and without names, in a world where a true text is a noisy copy of its class's mean."""
    generator = torch.Generator().manual_seed(0)
    truth, *noise = torch.randn(3, 12, 200, generator=generator)
    images = truth[:, None] + 2 * torch.randn(12, 30, 200, generator=generator)
    tasks, base = [Task(0, 0, 8, 1), Task(1, 8, 12, 1)], images[:8].flatten(0, 1).double()
    state = {
        "moments/gram": (base.T @ base).triu(),
        "means": torch.cat([images[:8].mean(1), images[8:, 0]]),
        "counts": torch.tensor([30] * 8 + [1] * 4),
        "names": texts_of(truth + noise[0] / 2, noise[1]),
    }
    backbone = SimpleNamespace(text_tower=lambda: SimpleNamespace(image_projection=torch.eye(200)))
    found = []
    for kind in (calib.FedCalibNames, FedCalib):
        method = kind(SETTINGS, Shape(names, tasks, 32, True, "flip"), backbone)
        ended = method.end_task(method.end_task(state, tasks[0]), tasks[1])
        found.append(ended["head"])
    return *found, (truth - ended["test/centre"]) @ ended["test/whitening"]


def test_true_names_bring_one_shot_classes_nearer_to_their_means():
    named, plain, truth = (head[8:] for head in heads(["word"] * 12, lambda true, _: true))
    assert (functional.cosine_similarity(named, truth) > functional.cosine_similarity(plain, truth) + 0.1).all()


@pytest.mark.parametrize(
    ("names", "texts_of", "passed_over"),
    [
        ([f"class_{label}" for label in range(12)], lambda true, _: true, slice(None)),
        (["word"] * 12, lambda _, made_up: made_up, slice(None)),
        (["word"] * 11 + ["n01440764"], lambda true, _: true, slice(11, 12)),
        (["word"] * 12, lambda true, made_up: torch.cat([true[:8], made_up[8:]]), slice(8, 12)),
    ],
)
def test_a_class_with_a_meaningless_name_is_fed_calibs_own(names, texts_of, passed_over):
    named, plain, _ = heads(names, texts_of)
    assert toy.changed_rows(named, plain) == [label for label in range(12) if label not in range(12)[passed_over]]


def test_a_pack_learns_a_name_from_its_own_files_and_then_takes_photos(clip, cli, tmp_path, monkeypatch):
    # The tiny CLIP is random, so its names are made to count.
    monkeypatch.setattr(calib, "fitted_directions", lambda directions, means, known: directions)
    own = shutil.copytree(clip.settings["backbone.name"], tmp_path / "clip")
    assert cli(*clip.lab.command("fed-calib-names", tmp_path / "runs", **clip_settings(own)))[0] == 0
    assert cli("pack", *(tmp_path / "runs").glob("fed-*"), "--out", tmp_path / "model")[0] == 0
    shutil.rmtree(own)
    code, _, said = cli("learn", tmp_path / "model", "--name", " scratched lens", "--out", tmp_path / "named")
    assert code == 0 and "'scratched lens' from its name alone" in said
    assert "scratched lens by name" in (tmp_path / "named" / "README.md").read_text()

    (tmp_path / "photos").mkdir()
    for index in range(6):
        toy.picture((120, 0, 120), np.random.default_rng(index)).save(tmp_path / "photos" / f"{index}.png")
    words = ["--name", "Scratched_Lens", "--out", tmp_path / "taught", tmp_path / "photos"]
    assert "Added 6 images to 'scratched lens'" in cli("learn", tmp_path / "named", *words)[2]
    first, named, taught = (ffscil.load_model(tmp_path / folder) for folder in ("model", "named", "taught"))
    photo = toy.picture((120, 0, 120), np.random.default_rng(9))
    np.testing.assert_allclose(named.scores(photo)[:, :-1], first.scores(photo), atol=1e-4)
    assert named.classes == taught.classes == [*first.classes, "scratched lens"]
    assert taught.scores(photo)[0, -1] > named.scores(photo)[0, -1]
    assert taught.predict(photo, unknown=True) == ["scratched lens"]

    for name, cause in (("class_07", "says nothing"), ("Blue", "already has"), ("a\nb", "control character")):
        code, _, said = cli("learn", tmp_path / "model", "--name", name, "--out", tmp_path / "refused")
        assert code == 2 and cause in said and not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("method", "words", "cause"),
    [
        ("fed-calib", ["--name", "lens"], "timm/vit_base_patch16_clip_224.openai"),
        ("fed-calib-names", ["--name", "lens"], "do not describe their images"),
        ("fed-calib", [], "nothing to learn"),
    ],
)
def test_a_model_that_cannot_learn_a_name_says_why(lab, cli, tmp_path, method, words, cause):
    code, _, said = cli("learn", lab.trace(method).directory, *words, "--out", tmp_path / "out")
    assert code == 2 and cause in said


@pytest.mark.parametrize("method", ["zero-shot", "fedcap"])
def test_a_class_that_is_taught_by_name_gets_its_text_features(clip, cli, tmp_path, method):
    run = clip.lab.trace(method, **clip.settings).directory
    assert cli("learn", run, "--name", "pink", "--out", tmp_path / "named")[0] == 0
    expected = clip.model.encode_text(padded(["a photo of a pink" + "." * (method == "zero-shot")]), normalize=True)
    model = ffscil.load_model(tmp_path / "named")
    torch.testing.assert_close(model.state["names"][-1:], expected, atol=1e-4, rtol=1e-4)
    assert model.scores(np.zeros((32, 32, 3), np.uint8)).shape == (1, 9)


@pytest.mark.parametrize("profile", profiles())
def test_the_experiment_suits_clip_in_every_profile(profile):
    for plan in Request("names", load_experiment("names"), profile).plans():
        assert plan.settings.backbone.size % 16 == 0
        if plan.dataset == "digits":
            assert all(map(is_meaningful, load_dataset("digits", None, plan.settings.data).class_names))
