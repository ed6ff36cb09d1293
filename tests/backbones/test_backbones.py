import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from ffscil.backbones.blocks import attend
from ffscil.backbones.loading import CPU, load_backbone
from ffscil.backbones.text import embed_texts
from ffscil.backbones.vit import PromptedViT, Slots
from ffscil.devices import Compute, choose_compute
from ffscil.errors import UserError
from ffscil.settings import BackboneSettings
from ffscil.tensors import digest

IMAGES = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def load(kind="vit", compute=CPU, **settings):
    return load_backbone(kind, BackboneSettings(**{"size": 32} | settings), 32, compute)


@pytest.fixture
def tiny():
    return load(name="test_vit", weights="random")


@pytest.mark.parametrize(
    "options",
    [{}, {"init_values": 0.5}, {"reg_tokens": 2, "no_embed_class": True}, {"pre_norm": True, "qk_norm": True},
     {"global_pool": "avg"}, {"class_token": False, "global_pool": "map"}],
)  # fmt: skip
def test_empty_slots_give_timms_own_forward_pass(options):
    model = timm.create_model("test_vit", img_size=32, num_classes=0, **options)
    vit = PromptedViT(model, 32, [0.5] * 3, [0.5] * 3, "", CPU)
    for features in (vit(IMAGES), vit.features(IMAGES)):
        torch.testing.assert_close(features, model(vit.preprocess(IMAGES)))


def test_bf16_is_close_to_fp32(tiny):
    slots = Slots(prefixes={1: torch.randn(3, 2, 5, 64)})
    rounded = load(name="test_vit", weights="random", compute=Compute(CPU.device, torch.bfloat16))
    assert torch.cosine_similarity(tiny(IMAGES, slots), rounded(IMAGES, slots)).min() > 0.999


def test_prefixes_join_after_the_projections(tiny):
    attention, x, prefix = tiny.model.blocks[0].attn, torch.randn(1, 5, 64), torch.randn(1, 2, 3, 64)
    query, key, value = attention.qkv(x[0]).chunk(3, 1)
    key, value = torch.cat([prefix[0, 0], key]), torch.cat([prefix[0, 1], value])
    heads = [(query[:, h] @ key[:, h].T / 32**0.5).softmax(1) @ value[:, h] for h in (slice(32), slice(32, 64))]
    torch.testing.assert_close(
        attend(attention, x, attention.qkv(x), slice(None), prefix, None)[0], torch.cat(heads, 1)
    )


def test_lora_equals_a_change_of_the_query_and_value_weights(tiny):
    down, up = torch.randn(2, 4, 64) / 8, torch.randn(2, 64, 4) / 8
    merged = timm.create_model("test_vit", img_size=32, num_classes=0).requires_grad_(False)
    merged.load_state_dict(tiny.model.state_dict())
    merged.blocks[0].attn.qkv.weight += torch.cat([up[0] @ down[0], torch.zeros(64, 64), up[1] @ down[1]])
    torch.testing.assert_close(tiny(IMAGES, Slots(lora={0: (down, up)})), merged(tiny.preprocess(IMAGES)))


def test_prompt_tokens_take_the_class_tokens_position_and_give_the_mean_output(tiny):
    model, tokens = tiny.model, torch.randn(3, 25, 64)
    x = model._pos_embed(model.patch_embed(tiny.preprocess(IMAGES)))
    x = model.norm(model.blocks(torch.cat([x[:, :1], tokens + model.pos_embed[:, :1], x[:, 1:]], 1)))
    torch.testing.assert_close(tiny(IMAGES, Slots(tokens=tokens)), x[:, 1:26].mean(1))


def test_remembered_features_follow_every_change_of_their_slots(tiny):
    prefix, factor = torch.randn(3, 2, 5, 64), torch.randn(2, 64, 64)
    choices = [
        Slots(prefixes={0: prefix}),
        Slots(prefixes={1: prefix}),
        Slots(prefixes={0: prefix.flip(0)}),
        Slots(tokens=prefix[:, 0]),
        Slots(lora={0: (factor, factor)}),
    ]
    for _ in range(2):
        for slots in choices:
            torch.testing.assert_close(tiny.features(IMAGES, slots), tiny(IMAGES, slots), atol=1e-4, rtol=1e-4)
        prefix.mul_(2)
        factor.mul_(0.1)


@pytest.mark.parametrize("fused", [False, True])
def test_a_digest_notices_an_optimisers_step(fused):
    weights = {"w": torch.ones(3, requires_grad=True)}
    before = digest(weights)
    weights["w"].sum().backward()
    torch.optim.SGD(weights.values(), 0.1, fused=fused).step()
    assert digest(weights) != before


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_local_weights_file(tmp_path, suffix):
    model = timm.create_model("test_vit", img_size=32, num_classes=0)
    (save_file if suffix == ".safetensors" else torch.save)(model.state_dict(), path := tmp_path / f"mine{suffix}")
    vit = load(name="test_vit", weights=str(path))
    torch.testing.assert_close(vit(IMAGES), model(vit.preprocess(IMAGES)))
    assert str(tmp_path) not in vit.description
    with pytest.raises(UserError, match="do not fit"):
        load(name="vit_tiny_patch16_224", weights=str(path))
    path.write_bytes(b"cut")
    with pytest.raises(UserError, match="Cannot read the weights"):
        load(name="test_vit", weights=str(path))


@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_a_local_transformers_folder_gives_transformers_features(tmp_path, family):
    sizes = (
        {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
        if family == "ViT"
        else {"hidden_size": 384, "num_attention_heads": 6}
    )
    side = 32 if family == "ViT" else 28
    model = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(image_size=side, **sizes)
    ).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1] * 3, "image_std": [0.3] * 3}))
    images = IMAGES[..., :side, :side]
    expected = model(pixel_values=(images / 255 - 0.1) / 0.3).last_hidden_state[:, 0]
    torch.testing.assert_close(load(name=str(tmp_path), size=side)(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "nonesuch"}, "timm has no model"),
        ({"name": "resnet18"}, "not a ViT"),
        ({"name": "test_vit", "size": 30}, "multiple of 16"),
    ],
)
def test_unfit_backbones(settings, cause):
    with pytest.raises(UserError, match=cause):
        load(weights="random", **settings)


@pytest.mark.parametrize(
    ("statistics", "fresh", "updated"), [("trained", False, True), ("frozen", False, False), ("frozen", True, True)]
)
def test_batch_norm_statistics(statistics, fresh, updated):
    cnn = load("cnn", cnn="test_resnet", cnn_statistics=statistics)
    weights = cnn.initial_weights()
    assert cnn(weights, IMAGES[:1], train=True, fresh=fresh).shape == (1, cnn.width)
    assert weights["bn1.running_mean"].any() == updated


@pytest.mark.parametrize("seed", [0, 7, 2**63 - 1])
def test_a_step_draws_from_its_seed_and_leaves_the_callers_numbers_alone(seed):
    before = torch.get_rng_state()
    with CPU.step(seed):
        drawn = torch.rand(4)
    assert torch.equal(drawn, torch.rand(4, generator=torch.Generator().manual_seed(seed)))
    assert torch.equal(torch.get_rng_state(), before)


def test_an_absent_device_is_refused():
    with pytest.raises(UserError, match="auto or one of"):
        choose_compute("cuda:99", "auto")


@pytest.mark.hub
@pytest.mark.parametrize(("name", "size"), [("facebook/dinov2-small", 518), ("google/vit-base-patch16-224", 224)])
def test_converted_checkpoints_give_transformers_features(name, size):
    vit, model = load(name=name, size=size), transformers.AutoModel.from_pretrained(name).eval()
    with torch.no_grad():
        expected = model(pixel_values=vit.preprocess(IMAGES[:1])).last_hidden_state[:, 0]
    torch.testing.assert_close(vit(IMAGES[:1]), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.hub
def test_text_encoders(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    (cat, kitten, truck), is_clip = embed_texts(name, ["a cat", "a little kitten", "a truck"], "")
    assert cat @ kitten > cat @ truck and not is_clip
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(tmp_path)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=small | {"eos_token_id": tokenizer.sep_token_id}, vision_config=small)
    (clip := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path)
    embedded, is_clip = embed_texts(str(tmp_path), ["a cat"], "")
    expected = clip.text_projection(
        clip.text_model(tokenizer(["a cat"], return_tensors="pt")["input_ids"]).pooler_output
    )
    torch.testing.assert_close(embedded, expected)
    assert is_clip
