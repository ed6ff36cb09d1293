"""The feature cache gives what a pass without it would give, whatever was cached before."""

import stat
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn import functional

from ffscil.backbones.cache import LIMIT_VARIABLE, FeatureStore
from ffscil.backbones.loading import CPU, forget_backbones, load_backbone
from ffscil.backbones.variants import weights_of, with_branches, with_changed_layers, with_weights
from ffscil.settings import BackboneSettings

IMAGES = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TINY = BackboneSettings(name="test_vit", weights="random", size=32, cnn="test_resnet")
SHIFT = torch.linspace(-1, 1, 64)


@pytest.fixture(autouse=True)
def cache_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, "10")
    forget_backbones()
    yield
    forget_backbones()


def load(kind="vit"):
    return load_backbone(kind, TINY, 32, CPU)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def in_the_middle(value):
    """NumPy prints only the ends of a long array."""
    return np.r_[np.zeros(500), np.linspace(0, value, 64), np.zeros(500)].astype(np.float32)


BRANCHES = {
    "a number": lambda value: lambda block, x: value * SHIFT,
    "a tensor": lambda value: lambda block, x, shift=value * SHIFT: shift,
    "an array": lambda value: lambda block, x: torch.tensor(in_the_middle(value))[500:564],
    "a block": lambda value: lambda block, x: SHIFT if block == value else 0,
    "a function": lambda value: lambda block, x: (functional.relu if value == 1 else functional.silu)(x),
    "a choice that a blank image never meets": lambda value: (
        lambda block, x: value * SHIFT if x.std(0, correction=0).sum() > 0 else 0
    ),
}


@pytest.mark.parametrize("differing", BRANCHES)
def test_variants_that_declare_nothing_never_get_each_others_features(differing):
    features = []
    for value in (1, 2, 1):
        variant = with_branches(load(), BRANCHES[differing](value), {})
        features.append(variant.features(IMAGES))
        assert_close(features[-1], variant(IMAGES))
    assert not torch.allclose(features[0], features[1], atol=1e-3) and torch.equal(features[0], features[2])


def test_changed_layers_and_weights_are_told_apart_too():
    vit = load()
    for scale in (0.0, 0.5):
        changed = with_changed_layers(vit, lambda block, name, x, scale=scale: scale * x if name == "attn.proj" else 0)
        reweighted = with_weights(vit, weights_of(vit) | {"norm.bias": scale * SHIFT})
        for variant in (changed, reweighted):
            assert_close(variant.features(IMAGES), variant(IMAGES))


def test_the_same_variant_is_served_from_the_disk_after_one_blank_pass():
    sizes = []

    def branch(block, x):
        sizes.extend([len(x)] if block == 0 else [])
        return 0.5 * functional.layer_norm(x, x.shape[-1:]) * SHIFT.to(x.dtype)

    first, second = (with_branches(load(), branch).features(IMAGES) for _ in range(2))
    assert sizes == [1, 16, 1] and torch.equal(first, second)


def test_a_variant_that_draws_or_keeps_a_tally_does_the_same_each_time():
    tally, ends = torch.zeros(1), []

    def tallying(block, x):
        tally.add_(len(x))
        return 0

    for _ in range(2):
        with CPU.step(0):
            tally.zero_()
            with_branches(load(), tallying).features(IMAGES)
            with_branches(load(), lambda block, x: functional.dropout(x, 0.5)).features(IMAGES)
            ends.append((tally.item(), torch.rand(()).item()))
    assert ends[0] == ends[1]


@contextmanager
def hooked(vit):
    with vit.model.norm.register_forward_hook(lambda layer, given, output: output + 1):
        yield


@contextmanager
def swapped_through_data(vit):
    vit.model.norm.bias.data.add_(1)
    yield
    vit.model.norm.bias.data.sub_(1)


@pytest.mark.parametrize("change", [hooked, swapped_through_data])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_backbone_that_is_changed_for_a_while_neither_reads_nor_fills_the_cache(change, is_warm):
    vit = load()
    frozen = vit.features(IMAGES) if is_warm else vit(IMAGES)
    with change(vit):
        assert_close(vit.features(IMAGES), frozen + 1)
    assert_close(vit.features(IMAGES), frozen)


def test_features_under_autocast_are_not_kept():
    variant = with_branches(load(), lambda block, x: 0)
    with torch.autocast("cpu", torch.bfloat16):
        variant.features(IMAGES)
    assert_close(variant.features(IMAGES), variant(IMAGES))


def test_a_hooked_cnn_is_not_served_from_the_cache():
    cnn = load("cnn")
    plain = cnn.untrained_features(IMAGES)
    with cnn.model.register_forward_hook(lambda layer, given, output: output + 1):
        assert_close(cnn.untrained_features(IMAGES), plain + 1)


def test_the_next_run_gets_a_backbone_that_an_earlier_one_has_not_changed():
    vit = load()
    frozen = vit(IMAGES)
    vit.model.norm.bias.data.add_(1)
    assert torch.equal(load()(IMAGES), frozen)


def test_only_the_owner_may_read_the_cache(tmp_path):
    store = FeatureStore("test", "")
    store.write({b"key": torch.ones(2)})
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600
    store.path.chmod(0o644)  # as an earlier release left it
    assert store.read([b"key"]) and stat.S_IMODE(store.path.stat().st_mode) == 0o600
