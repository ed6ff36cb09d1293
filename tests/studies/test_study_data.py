"""Studies read images as runs do, and pass on what the loader has to say."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import BertConfig, BertModel

import toy
from ffscil import devices
from ffscil.io.files import hash_json
from ffscil.registry import find_profile
from ffscil.studies import sources
from ffscil.studies.fedtpg.data import read_collection
from ffscil.studies.fedtpg.settings import TpgSettings
from ffscil.studies.fedtpg.study import FedTpg
from ffscil.studies.one_round.study import OneRound
from ffscil.studies.sources import ImageFeatures
from ffscil.studies.study import StudyRequest
from ffscil.tensors import digest

LEAK = "1 of 41 test images are copies of training images"


def setup_for(dataset, data):
    return FedTpg("fedtpg").setups(StudyRequest("laptop", dataset, str(data)))[0]


def source_of(setup):
    return FedTpg("fedtpg").source(setup, TpgSettings(**setup.settings))


def write_coop(folder, scale, kind):
    """Four classes of grey ramps. The test images reach further than the training ones, and must not set the range."""
    entries = {"train": [], "test": []}
    for split, top in (("train", 200), ("test", 250)):
        for label in range(4):
            ramp = np.roll(np.linspace(0, top, 64), label).reshape(8, 8).round()
            Image.fromarray((ramp * scale).astype(kind)).save(folder / f"{split}{label}.tif")
            entries[split].append([f"{split}{label}.tif", label, f"class {label}"])
    (file := folder / "split_zhou_Ramps.json").write_text(json.dumps(entries))
    sizes = [(folder / path).stat().st_size for part in entries.values() for path, _, _ in part]
    return file, hash_json([entries, sizes])


@pytest.mark.parametrize(("scale", "kind"), [(16, np.uint16), (1 / 200, np.float32)])
def test_coop_scales_deep_images_by_the_training_range(tmp_path, capsys, scale, kind):
    file, unscaled_fingerprint = write_coop(tmp_path, scale, kind)
    collection, fingerprint = read_collection(file, {}, "{}")
    for images, top in ((collection.train, 200), (collection.test, 250)):
        expected = (np.linspace(0, top, 64).round() / 200 * 255).clip(0, 255)
        assert np.abs(images.read(np.array([0]), 8)[..., 0].ravel() - expected).max() <= 1
    assert fingerprint != unscaled_fingerprint
    note = f"Pixel values from 0 to {200 * scale:g} are scaled from black to white."
    assert source_of(setup_for("coop", tmp_path)).notes == [note] and note in capsys.readouterr().err


def test_coop_keeps_the_pixels_and_fingerprint_of_ordinary_images(tmp_path):
    file, expected = write_coop(tmp_path, 1, np.uint8)
    collection, fingerprint = read_collection(file, {}, "{}")
    assert fingerprint == expected and collection.test.read(np.array([0]), 8).max() == 250 and not collection.notes


def test_a_leak_reaches_the_terminal_and_the_notes(tmp_path, capsys):
    toy.write_folders(tmp_path)
    shutil.copy(tmp_path / "train/class0/train0.png", tmp_path / "test/class0")
    setup = setup_for("folder", tmp_path)
    assert LEAK in source_of(setup).notes[0] and LEAK in capsys.readouterr().err
    ImageFeatures(setup)
    assert LEAK in capsys.readouterr().err


def test_an_edit_that_keeps_a_coop_files_size_makes_other_runs(tmp_path):
    write_coop(tmp_path, 1, np.uint8)
    before = source_of(setup_for("coop", tmp_path))
    Image.fromarray(np.zeros((8, 8), np.uint8)).save(tmp_path / "train0.tif")
    after = source_of(setup_for("coop", tmp_path))
    assert before.fingerprint == after.fingerprint and before.extras != after.extras


def test_image_features_are_keyed_by_the_profiles_backbone_its_weights_and_the_precision(tmp_path, monkeypatch):
    toy.write_folders(tmp_path)

    def weights_hash(size, seed, is_bf16=False):
        monkeypatch.setattr(devices, "has_bf16", lambda _: is_bf16)
        torch.manual_seed(seed)
        # The same name and settings, as when the file under a hub name changes.
        vit = SimpleNamespace(checkpoint_hash=digest({"w": torch.randn(2)}), normalisation={})
        monkeypatch.setattr(sources, "load_backbone", lambda *_: vit)
        monkeypatch.setattr(sources, "PromptedViT", SimpleNamespace)
        monkeypatch.setitem(find_profile("laptop").settings["backbone"], "size", size)
        return ImageFeatures(setup_for("folder", tmp_path)).source(list).inputs_hash

    assert weights_hash(112, 0) == weights_hash(112, 0)
    assert len({weights_hash(112, 0), weights_hash(112, 1), weights_hash(224, 0), weights_hash(112, 0, True)}) == 4


def test_intents_are_keyed_by_the_encoders_weights_and_never_by_its_unread_pooler(tmp_path):
    queries = [[f"query {number}", "greet"] for number in range(30)]
    (tmp_path / "data_full.json").write_text(json.dumps({"train": queries, "test": queries}))
    (tmp_path / "domains.json").write_text(json.dumps({"talk": ["greet"]}))
    config = BertConfig(vocab_size=6, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    study, encoder = OneRound("one-round"), tmp_path / "encoder"
    (setup,) = study.setups(StudyRequest("laptop", "clinc150", str(tmp_path), set=[f"text_encoder={encoder}"]))

    def weights_hash(seed):
        torch.manual_seed(seed)
        return study.source(setup, study.Settings(**setup.settings)).weights_hash

    BertModel(config, add_pooling_layer=False).save_pretrained(encoder)
    (encoder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nquery\n")
    before = weights_hash(0)
    assert weights_hash(1) == before
    BertModel(config, add_pooling_layer=False).save_pretrained(encoder)
    assert weights_hash(0) != before
