import json
import math

import pytest
import torch

import toy
from ffscil.backbones import hub
from ffscil.backbones.loading import CPU
from ffscil.errors import UserError
from ffscil.studies.fedtpg.clip import MEAN, aligned_stand_in, stated_normalisation
from ffscil.studies.fedtpg.data import client_blocks, digit_collections, read_collection
from ffscil.studies.fedtpg.settings import TpgSettings
from ffscil.studies.fedtpg.study import FedTpg
from ffscil.studies.fedtpg.training import Problem, PromptFederation, PromptGenerator, knowledge_loss
from ffscil.studies.record import read_study_records
from ffscil.studies.run import Trial, rounds
from ffscil.tensors import digest
from tex import check_report

STUDY = FedTpg("fedtpg")
NAMES = ["red one", "blue two", "green three"]


def settings(**changes):
    return TpgSettings(**STUDY.description["defaults"] | changes)


@pytest.fixture(scope="module")
def clip(isolated):
    return aligned_stand_in(CPU, steps=120)


def test_the_generator_has_the_cards_size():
    generator = PromptGenerator(512, 4, 4)
    assert (sum(p.numel() for p in generator.parameters()), len(generator.state_dict())) == (4_206_080, 15)
    assert {generator(torch.randn(count, 512)).shape for count in (1, 7)} == {(4, 512)}


def test_the_prompt_depends_on_the_set_of_names():
    generator, names = PromptGenerator(16, 4, 4), torch.randn(5, 16)
    torch.testing.assert_close(generator(names), generator(names.flip(0)))
    assert not torch.allclose(generator(names), generator(names[:4]))
    alone = generator(names[:1])
    generator.queries.data.normal_()
    torch.testing.assert_close(generator(names[:1]), alone[:1].expand(4, -1))


def test_the_generator_by_hand():
    # One name, normalised to (1, -1), passes through as A. Then u = 2 and g = 1 in the first of 8 gated units.
    generator = PromptGenerator(2, 1, 1).requires_grad_(False)
    for name, parameter in generator.named_parameters():
        parameter.fill_(1.0 if "norm.weight" in name else 0.0)
    generator.attention.in_proj_weight[4:] = generator.attention.out_proj.weight[:] = torch.eye(2)
    generator.widen.weight[0, 0], generator.widen.weight[8, 0], generator.narrow.weight[1, 0] = 2, 1, 1
    gelu = (1 + math.erf(0.5**0.5)) / 2
    assert generator(torch.tensor([[9.0, 3]]))[0].tolist() == pytest.approx([1, -1 + 2 * gelu], abs=1e-4)


def test_knowledge_loss_by_hand():
    assert knowledge_loss(torch.eye(2), torch.tensor([[0.6, 0.8], [0, 1]])) == pytest.approx(0.2)


def test_the_nine_data_sets_have_thirty_clients():
    sizes = [[len(block) for block in client_blocks(base, 20)] for base in (50, 51, 50, 19, 51, 24, 51, 98, 199)]
    assert sizes[:2] == [[20, 30], [20, 20, 11]] and sizes[7] == [20] * 4 + [18] and sum(map(len, sizes)) == 30
    assert [label for block in client_blocks(199, 20) for label in block] == list(range(199))


def test_a_prompt_of_words_equals_those_words(clip):
    words = clip.tokenizer("a photo of a")["input_ids"][1:-1]
    prompt = clip.model.text_model.embeddings.token_embedding.weight[words]
    torch.testing.assert_close(clip.prompted(prompt, NAMES), clip.text_features("a photo of a {}.", NAMES))


def test_padding_changes_no_text_feature(clip):
    torch.testing.assert_close(clip.encode_texts(["one", "a photo of a red one."])[:1], clip.encode_texts(["one"]))


def test_a_client_keeps_its_momentum_and_schedule_and_the_mean_is_plain(clip):
    federation, phase = PromptFederation(settings(method="fedcoop", rounds=2, weight_decay=0.0), clip), rounds(2)[1]
    state, data = federation.initial_state(), Problem(NAMES, "{}", torch.randn(3, 64), torch.arange(3))
    first = federation.client_update(state, {}, data, phase)
    second = federation.client_update(state, first.private, data, phase)
    steps = [state["prompt"] - update.message["prompt"] for update in (first, second)]
    torch.testing.assert_close(steps[1], 0.5 * 1.9 * steps[0])  # half the rate, and the same gradient again
    merged = federation.aggregate(state, [first.message, second.message], phase)
    torch.testing.assert_close(state["prompt"] - merged["prompt"], (steps[0] + steps[1]) / 2)


@pytest.mark.parametrize("method", ["fedcoop", "fedkgcoop", "fedtpg"])
def test_training_lowers_the_loss_and_changes_no_clip_weight(clip, tmp_path, method):
    before, trial = digest(clip.model.state_dict()), Trial(tmp_path, 0, CPU)
    figures = STUDY.measure(
        trial, settings(method=method, rounds=6, classes_per_client=10), (clip, digit_collections()[:1])
    )
    losses = [exchange.losses["loss"] for exchange in trial.checkpoint.manifest.history.exchanges]
    assert losses[-1] < losses[0] and digest(clip.model.state_dict()) == before
    assert figures["accuracy"]["Coloured digits"]["new"] > 15  # chance is 5


def test_the_stand_in_is_aligned_on_other_images():
    aligned, studied = digit_collections(for_alignment=True)[0], digit_collections()[0]
    parts = [part.read(list(range(len(part.labels))), 8) for part in (aligned.train, studied.train, studied.test)]
    sets = [{image.tobytes() for image in part} for part in parts]
    assert not (sets[0] & sets[1] or sets[0] & sets[2] or sets[1] & sets[2])


def test_a_clip_folder_with_split_files_and_with_class_folders(clip, cli, tmp_path):
    for part in (clip.model, clip.tokenizer):
        part.save_pretrained(tmp_path / "clip")
    images = toy.write_folders(tmp_path / "coop" / "pets" / "images", ["red_one", "green_one", "blue_one", "white_one"])
    split = {
        name: [
            [f"{name}/{p.parent.name}/{p.name}", len(p.parent.name) + ord(p.parent.name[0]) * 9, p.parent.name]
            for p in sorted((images / name).rglob("*.png"))
        ]
        for name in ("train", "test")
    }
    (file := images.parent / "split_zhou_OxfordPets.json").write_text(json.dumps(split))
    collection, _ = read_collection(file, STUDY.description["coop"], "{}")
    assert collection.names(collection.base) == ["blue one", "green one"] and "pet" in collection.template

    common = ["fedtpg", "--profile", "paper", "--seeds", "0", "--results", tmp_path, "--set", "rounds=1"]
    common += ["--set", f"clip={tmp_path / 'clip'}"]
    for data in (["--data", tmp_path / "coop"], ["--dataset", "folder", "--data", images]):
        assert cli("sweep", *common, *data)[0] == cli("report", *common, *data, "--out", tmp_path / "out")[0] == 0
    check_report(tmp_path / "out", "coop_summary", "folder_bars")
    records = read_study_records(tmp_path, "fedtpg")
    assert len(records) == 8 and str(tmp_path) not in "".join(record.model_dump_json() for record in records)
    assert {len(record.provenance["weights_hash"]) for record in records} == {16}
    (tmp_path / "clip" / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    assert cli("sweep", *common, *data, "--dry-run")[1].count("to do") == 4
    next(images.rglob("*.png")).unlink()
    assert "do not exist" in cli("sweep", *common, "--data", tmp_path / "coop")[2]


def test_aircrafts_lists(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "variants.txt").write_text("Cessna 172\nA300\n")
    for split, lines in {"train": "1 A300\n2 Cessna 172\n", "test": "2 Cessna 172\n"}.items():
        (tmp_path / f"images_variant_{split}.txt").write_text(lines)
    for number in (1, 2):
        (tmp_path / "images" / f"{number}.jpg").touch()
    collection, _ = read_collection(tmp_path / "variants.txt", STUDY.description["coop"], "{}")
    assert (collection.classes, collection.train.labels.tolist()) == (["Cessna 172", "A300"], [1, 0])


def test_a_normalisation_is_never_guessed_for_want_of_a_network(monkeypatch):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(hub, "optional_file", offline)
    with pytest.raises(UserError, match="how its images are normalised"):
        stated_normalisation("lab/clip")
    monkeypatch.setattr(hub, "optional_file", lambda *_: None)
    assert stated_normalisation("lab/clip")[0] == MEAN
