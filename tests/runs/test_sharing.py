"""A run's figures do not depend on the runs before it, even where weights change under their name."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import toy
from ffscil.backbones import hub
from ffscil.backbones.loading import CPU, forget_backbones, load_backbone
from ffscil.errors import UserError
from ffscil.runs import sharing
from ffscil.settings import BackboneSettings
from ffscil.sweeps.tune import tune

ON_THE_HUB = {"backbone.name": "lab/net", "backbone.weights": "pretrained"}


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """Puts other weights under the name lab/net at each call, as a new process would find them."""
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path / "cache"))
    (folder := hub.fetched_folder("lab/net")).mkdir(parents=True)
    (folder / "config.json").write_text('{"architecture": "test_vit"}')
    weights = load_backbone("vit", BackboneSettings(name="test_vit", weights="random", size=32), 32, CPU).model

    def with_weights(shift, **preprocessor):
        save_file(weights.state_dict() | {"norm.bias": torch.linspace(0, shift, 64)}, folder / "model.safetensors")
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
        forget_backbones()

    with_weights(0)
    yield with_weights
    forget_backbones()


@pytest.mark.parametrize("change", [{"shift": 3}, {"shift": 0, "image_std": 0.1}])
def test_a_base_task_of_other_weights_is_not_shared(lab, upload, tmp_path, capsys, change):
    lab.prepare("fed-ncm", tmp_path, **ON_THE_HUB).execute()
    upload(**change)
    after_another, alone = (lab.prepare("fed-ncm", results, shots=1, **ON_THE_HUB) for results in (tmp_path, None))
    assert toy.outcome(after_another.execute()) == toy.outcome(alone.execute())
    assert "sharing" not in capsys.readouterr().err
    lab.prepare("fed-ncm", tmp_path, shots=2, **ON_THE_HUB).execute()
    assert "sharing the base task" in capsys.readouterr().err


def test_an_adaptation_of_other_weights_is_not_shared(lab, upload, tmp_path):
    first = lab.prepare("fed-calib-lora", tmp_path, **ON_THE_HUB)
    first.compute_base_task()
    upload(3)
    after_another, alone = (lab.prepare("fed-ncm-lora", results, **ON_THE_HUB) for results in (tmp_path, None))
    assert after_another.adaptation_dir == first.adaptation_dir and first.adaptation_dir.exists()
    assert toy.outcome(after_another.execute()) == toy.outcome(alone.execute())


def in_bf16(run):
    """As precision=auto chooses on another machine."""
    return replace(run, compute=replace(run.compute, dtype=torch.bfloat16))


def test_a_base_task_of_another_precision_is_not_shared(lab, tmp_path):
    in_bf16(lab.prepare("fed-ncm", tmp_path, shots=1)).execute()
    assert toy.outcome(lab.prepare("fed-ncm", tmp_path).execute()) == toy.outcome(lab.trace("fed-ncm").directory)


def test_the_signature_follows_the_threads_and_the_text_encoder(lab, monkeypatch):
    run = lab.prepare("lander", text_encoder="lab/text")
    method = lab.untrained("lander").method
    monkeypatch.setattr(sharing, "embed_texts", lambda *_: (torch.rand(1, 4), False))

    def signature(seed):
        torch.manual_seed(seed)
        return sharing.sharing_signature(run.plan, method, run.compute)

    usual = signature(0)
    assert usual == signature(0) != signature(1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert signature(0) != usual


def test_a_run_is_resumed_only_with_its_own_weights_and_precision(lab, upload, tmp_path):
    run = lab.prepare("fed-ncm", tmp_path, **ON_THE_HUB)
    run.compute_base_task()
    with pytest.raises(UserError, match="precision fp32, and would now go on with bf16"):
        in_bf16(run).execute()
    upload(3)
    with pytest.raises(UserError, match="begun with the backbone's weights"):
        run.execute()
    upload(0)
    assert toy.outcome(run.execute()) == toy.outcome(lab.prepare("fed-ncm", **ON_THE_HUB).execute())


def test_a_search_compares_no_trials_of_different_weights(lab, upload, tmp_path):
    search = ("teen", "demo", "folder", lab.data, toy.SETTINGS | ON_THE_HUB, tmp_path)
    tune(*search, limit=1)
    upload(3)
    with pytest.raises(UserError, match="cannot be compared"):
        tune(*search, limit=2)
