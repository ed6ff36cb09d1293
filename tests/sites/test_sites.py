"""The server and the sites, without a network. test_sites_flower.py has that."""

import copy
import gc
import json
import math
import shutil
import stat
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import site_lab
import toy
from ffscil.addons.noise import SUMS, noise_multiplier
from ffscil.backbones.loading import load_backbone
from ffscil.errors import RunFailed, UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.images.dataset import load_dataset
from ffscil.protocol.site_data import scenario_of_sites
from ffscil.registry import built_in_methods
from ffscil.runs.record import read_record
from ffscil.sites import messages, transport
from ffscil.sites.journal import Ledger
from ffscil.sites.messages import Message
from ffscil.sites.policy import Spending, agreed_plan, plan_for_sites
from site_lab import HELD, SiteLab, plan_for

BRIEF = {"split.few_shot_tasks": 1, "federation.rounds": 1, "federation.base_rounds": 1}
PRIVATE = {"privacy.epsilon": 8.0}


@pytest.fixture(scope="module")
def images(tmp_path_factory, isolated):
    return site_lab.write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture
def sites(images, tmp_path):
    return SiteLab(images, tmp_path)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The server's time passes only while it pauses, by a second each time."""
    clock = SimpleNamespace(now=0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda _: setattr(clock, "now", clock.now + 1)
    monkeypatch.setattr(transport, "time", clock)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it only sharpens the memory meter, and takes longer than a toy run
    return clock


def assert_equal(real, simulated):
    for part in ("shape", "sessions", "exchanges", "holdings", "never_held", "notes"):
        assert getattr(read_record(real), part) == getattr(read_record(simulated), part)
    assert toy.outcome(real) == toy.outcome(simulated)


def final_state(directory):
    return Checkpoint(directory / "checkpoint", torch.device("cpu")).state()


def in_exchange(site, exchange, change):
    def tamper(name, request, answer):
        hit = name == site and isinstance(request, messages.Train) and request.exchange == exchange
        return change(answer) if hit else answer

    return tamper


@pytest.mark.parametrize("method", [name for name, entry in built_in_methods().items() if not entry.info.ceiling])
def test_every_method_gives_the_simulations_figures_and_model(sites, method):
    brief = BRIEF | {"federation.clients_per_round": 2}
    assert_equal(sites.serve(method, sites.fleet(allowed_methods=[method]), **brief), sites.simulate(method, **brief))


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("fed-dualp", {"upload.bits": 4, "client.proximal": 0.1, "server.optimiser": "adam"} | BRIEF),
        ("fed-calib", {"upload.bits": 8, "split.shuffle_classes": True, "federation.dropout": 0.3, "seed": 1}),
    ],
)
def test_add_ons_give_the_simulations_figures(sites, method, changes):
    assert_equal(sites.serve(method, **changes), sites.simulate(method, **changes))


def with_another(monkeypatch, *hashes):
    """Gives the sites a backbone that differs from the server's in these hashes."""

    def loaded(*arguments):
        backbone = copy.copy(load_backbone(*arguments))
        vars(backbone).update(dict.fromkeys(hashes, "another"))
        return backbone

    monkeypatch.setattr("ffscil.sites.client.load_backbone", loaded)


def test_a_site_whose_processor_rounds_the_positions_differently_takes_part(sites, monkeypatch):
    with_another(monkeypatch, "weights_hash")
    assert_equal(sites.serve("fed-ncm", **BRIEF), sites.simulate("fed-ncm", **BRIEF))


@pytest.mark.parametrize("method", ["fed-ncm", "fed-ncm-cnn"])
def test_a_site_with_other_weights_refuses_the_run(sites, monkeypatch, capsys, method):
    with_another(monkeypatch, "weights_hash", "checkpoint_hash")
    with pytest.raises(RunFailed, match="No site was ready"):
        sites.serve(method, **BRIEF)
    assert "lacks the server's backbone weights" in capsys.readouterr().err


def test_a_plug_in_runs_on_real_sites(sites, plugins):
    assert_equal(sites.serve("=1+1", **BRIEF), sites.simulate("=1+1", **BRIEF))


def test_a_plug_in_that_breaks_the_strict_protocol_gets_no_record_from_real_sites(sites, plugins, capsys):
    with pytest.raises(RunFailed, match="No site gave a usable answer in the test of task 0"):
        sites.serve("leaky", **BRIEF)
    assert "change with the other images of its batch" in capsys.readouterr().err
    assert not list(sites.results.glob("*/record.json"))


def test_the_record_counts_what_the_sites_hold_and_serves_report_and_predict(sites, cli):
    directory = sites.serve("fed-ncm")
    record = read_record(directory)
    assert record.holdings == {
        client: {label: 4 if label < 4 else 3 for label in labels} for client, labels in enumerate(HELD.values())
    }
    assert record.sessions[-1].total == [4, 4, 4, 4, 4, 4, 4, 2]
    assert [(site.name, site.total) for site in record.sessions[-1].breakdown.sites] == [(name, 10) for name in HELD]
    assert [exchange.clients for exchange in record.exchanges if exchange.task == 2] == [[0, 2], [0, 2]]
    assert record.row("strict")[-1] > 90
    assert not list((sites.folder / "state").glob("*/*"))

    code, out, _ = cli("predict", directory, sites.data / "c/test/class7/0.png")
    assert (code, out.splitlines()[-1].split(",")[-1]) == (0, "class7")
    settings = toy.flags(toy.settings_for("fed-ncm", **site_lab.SETTINGS))
    where = ["--results", sites.results, "--out", sites.folder / "report", "--methods", "fed-ncm"]
    code, out, _ = cli("report", "table1", "--profile", "demo", "--dataset", "sites", *where, *settings)
    assert code == 0
    assert f"{record.row('strict')[-1]:.2f}" in out


def test_a_manifest_that_names_sites_is_read_like_their_folders(sites):
    rows = [f"{path},{path.parent.name},{path.parts[-3]},{path.parts[-4]}" for path in sites.data.rglob("*.png")]
    (manifest := sites.folder / "all.csv").write_text("\n".join(["path,label,split,site", *rows]))
    fleet = sites.fleet()
    for client in fleet.clients.values():
        client.data = manifest
    real = sites.serve("fed-ncm", fleet)
    assert_equal(real, sites.simulate("fed-ncm", manifest))
    assert_equal(real, sites.simulate("fed-ncm"))


def test_a_site_with_one_class_and_no_split_and_the_operators_order_of_classes(sites):
    data = sites.own_data()
    shutil.move(data / "b/train/class5", data / "class5")
    shutil.rmtree(data / "b")
    shutil.move(data / "class5", data / "b/class5")
    order = [f"class{label}" for label in (7, 1, 3, 0, 5, 4)]
    (data / "classes.txt").write_text("\r\n".join(order) + "\r\n\r\n")
    real = sites.serve("fed-ncm", classes=order)
    assert_equal(real, sites.simulate("fed-ncm"))
    assert read_record(real).shape.class_names == order
    assert read_record(real).holdings[1] == {4: 3}


def with_tensor(name, change):
    return lambda answer: replace(answer, tensors=answer.tensors | {name: change(answer.tensors[name])})


class Garbage:
    def encoded(self):
        return {"header": b'{"kind": "upload", "bytes_down": 0, "losses": {}, "trained_values": 0}', "tensors": b"\x80"}


BAD_UPLOADS = {
    "NaN": ("fed-ncm", with_tensor("means", lambda means: means * math.nan), "NaN"),
    "infinite": ("fed-dualp", with_tensor("keys", lambda keys: keys + math.inf), "NaN"),
    "too narrow": ("fed-ncm", with_tensor("means", lambda means: means[:, :1]), "malformed"),
    "another task's class": ("fed-ncm", with_tensor("classes", lambda classes: classes + 4), "malformed"),
    "negative counts": ("fed-ncm", with_tensor("counts", lambda counts: -counts), "malformed"),
    "a row short": ("fed-dualp", with_tensor("keys", lambda keys: keys[:1]), "malformed"),
    "another type": ("fed-dualp", with_tensor("keys", lambda keys: keys.double()), "malformed"),
    "empty": ("fed-dualp", lambda answer: replace(answer, tensors={}), "malformed"),
    "no safetensors": ("fed-ncm", lambda answer: Garbage(), "malformed"),
    "another kind": ("fed-ncm", lambda answer: Message(messages.Finish()), "malformed"),
    "a failure": ("fed-ncm", lambda answer: Message(messages.Declined(reason="failed")), "its step failed"),
}


@pytest.mark.parametrize("fault", BAD_UPLOADS)
def test_a_bad_upload_is_skipped_and_named_and_its_site_goes_on(sites, fault, capsys):
    method, change, reason = BAD_UPLOADS[fault]
    directory = sites.serve(method, sites.fleet(in_exchange("b", 0, change)), **BRIEF | {"federation.base_rounds": 2})
    record = read_record(directory)
    assert [exchange.clients for exchange in record.exchanges[:2]] == [[0, 2], [0, 1, 2]]
    assert reason in next(note for note in record.notes if note.startswith("site b was skipped in 1 of"))
    assert "Skipped site b in task 0, round 1" in capsys.readouterr().err
    if method == "fed-ncm":  # b knows that its report was not used, so it gives it again, and is counted once
        assert final_state(directory)["counts"].tolist() == [8, 8, 8, 8, 6, 6]


def test_false_test_counts_are_left_out(sites):
    def tamper(name, request, answer):
        if name == "a" and isinstance(request, messages.Score) and request.task == 0:
            answer.header.session.total[0] += 100
        return answer

    record = read_record(sites.serve("fed-ncm", sites.fleet(tamper)))
    assert [session.total[:4] for session in record.sessions[:2]] == [[2, 2, 2, 4], [4, 4, 4, 4]]
    assert record.notes == ["the test images of site a are missing from these sessions: 0"]


def test_the_classes_of_a_dead_site_count_as_wrong_and_it_is_waited_for_once(sites, clock, capsys):
    def tamper(name, request, answer):
        if name == "c" and isinstance(request, messages.Score) and request.task == 1:
            fleet.away.add("c")
            return None
        return answer

    fleet = sites.fleet(tamper)
    record = read_record(sites.serve("fed-ncm", fleet))
    assert 600 <= clock.now < 700
    assert record.never_held == [7]
    assert (record.sessions[2].total[7], record.sessions[2].protocols["strict"].correct[7]) == (2, 0)
    assert "in session 2 no site tested these classes, so they count as wrong: class7" in record.notes
    assert "Skipped site c in task 2, round 1: it is not connected." in capsys.readouterr().err


def test_a_server_and_sites_that_are_killed_again_and_again_end_as_the_simulation(sites, monkeypatch):
    method, changes = "uopp", {"split.few_shot_tasks": 1, "evaluation.released": False}  # it keeps private state
    simulated, commit, commits, kills = sites.simulate(method, **changes), Checkpoint.commit, [], 0

    def dying_commit(self, *arguments):
        commits.append(self.folder)
        # The server dies when it has used the sites' answers, or a site in the middle of its step.
        if len(commits) % 5 == 0:
            raise toy.Killed
        commit(self, *arguments)

    monkeypatch.setattr(Checkpoint, "commit", dying_commit)
    while True:
        try:
            real = sites.serve(method, **changes)
            break
        except toy.Killed:
            kills += 1
    assert kills >= 3
    assert {folder.parent.name == "draft" for folder in commits[4::5]} == {True, False}
    assert_equal(real, simulated)


def test_a_group_is_sent_once_and_again_to_a_site_that_has_restarted(sites):
    def restart(name, request, answer):
        if name == "b" and isinstance(request, messages.Train) and request.exchange == 1:
            fleet.clients["b"] = sites.client("b")
        return answer

    fleet, changes = sites.fleet(restart), {"split.few_shot_tasks": 1, "federation.base_rounds": 1}
    assert_equal(sites.serve("fed-ncm-lora", fleet, **changes), sites.simulate("fed-ncm-lora", **changes))

    def adapter_sent(site):
        downloads = [message for name, message in fleet.sent if name == site and message.header.kind == "train"]
        return [(p.header.exchange, any(key.startswith("lora/") for key in p.tensors)) for p in downloads]

    assert adapter_sent("a") == [(0, True), (1, True), (2, False)]
    assert adapter_sent("b") == [(0, True), (1, True), (2, False), (2, True)]


def killed_in_task_1(sites, **changes):
    def tamper(name, request, answer):
        if isinstance(request, messages.Score) and request.task == 1:
            raise toy.Killed
        return answer

    fleet = sites.fleet(tamper)
    with pytest.raises(toy.Killed):
        sites.serve("fed-ncm", fleet, **changes)
    return fleet


@pytest.mark.parametrize(("loss", "cause"), [("state", "does not hold this site's state"), ("image", "have changed")])
def test_a_site_that_is_not_what_it_was_is_not_counted_twice(sites, loss, cause):
    data = sites.own_data()
    killed_in_task_1(sites)
    if loss == "state":
        shutil.rmtree(sites.folder / "state/a")
    else:
        (data / "a/train/class0/0.png").unlink()
    fleet = sites.fleet()
    if loss == "image":
        with pytest.raises(UserError, match="The images of site a have changed"):
            sites.serve("fed-ncm", fleet)
        fleet.withdraw("a")  # its process ends with the refusal
        fleet.away.add("a")
    record = read_record(sites.serve("fed-ncm", fleet))
    assert cause in fleet.refusals[0]
    assert record.exchanges[-1].clients == [2]


def test_sites_that_return_with_other_images_and_no_state_cannot_fill_the_first_images_run(sites):
    def kill(answer):
        raise toy.Killed

    data = sites.own_data()
    with pytest.raises(toy.Killed):
        sites.serve("fed-ncm", sites.fleet(in_exchange("a", 0, kill)))
    (first,) = sites.results.glob("fed-ncm_*")
    shutil.rmtree(sites.folder / "state")
    (data / "b/train/class0/0.png").unlink()
    with pytest.raises(UserError, match=f"The images of site b have changed .* or delete .*{first.name}"):
        sites.serve("fed-ncm")
    assert not (first / "record.json").exists()
    shutil.rmtree(first)
    second = sites.serve("fed-ncm")
    assert second != first
    assert_equal(second, sites.simulate("fed-ncm"))


def test_a_run_that_lacks_a_site_is_not_reused_once_the_site_is_mended(sites, cli):
    def failing(name, request, answer):
        return Message(messages.Declined(reason="failed")) if name == "c" and request.kind == "train" else answer

    lacking = sites.serve("fed-ncm", sites.fleet(failing))
    whole = sites.serve("fed-ncm")
    assert (read_record(lacking).never_held, read_record(whole).never_held) == ([7], [])
    assert_equal(whole, sites.simulate("fed-ncm"))
    fleet = sites.fleet()
    assert sites.serve("fed-ncm", fleet) == whole
    assert {message.header.kind for _, message in fleet.sent} == {"introduce", "finish"}
    settings = toy.flags(toy.settings_for("fed-ncm", **site_lab.SETTINGS))
    where = ["--results", sites.results, "--out", sites.folder / "report", "--methods", "fed-ncm"]
    code, out, _ = cli("report", "table1", "--profile", "demo", "--dataset", "sites", *where, *settings)
    assert code == 0 and f"{read_record(whole).row('strict')[-1]:.2f}" in out and "was skipped" not in out


def test_the_end_of_one_run_leaves_the_state_of_another(sites):
    sites.serve("fed-ncm", **BRIEF)
    fleet = killed_in_task_1(sites)
    fleet = site_lab.DirectFleet(fleet.clients)
    sites.serve("fed-ncm", fleet, **BRIEF)  # already finished
    assert_equal(sites.serve("fed-ncm", fleet), sites.simulate("fed-ncm"))


def test_classes_that_the_run_lacks_are_listed_and_recorded(sites, capsys):
    data, order = sites.own_data(), ["class0", "class1", "class2", "class4", "class6"]
    for folder in list(data.glob("b/*/class*")):
        folder.rename(folder.with_name(folder.name.replace("class", "kind")))
    (data / "classes.txt").write_text("\n".join(order))
    changes = {"split.base_classes": 3}
    notes = read_record(sites.serve("fed-ncm", classes=order, **changes)).data_notes
    assert notes[1:] == [
        "The run lacks all classes of site b, so they are left out: kind0, kind2, kind3, kind4, kind5.",
        "The run lacks these classes of site c, so they are left out: class3, class5, class7.",
    ]
    assert "Site b has these classes: kind0, kind2, kind3, kind4, kind5." in capsys.readouterr().err
    assert read_record(sites.simulate("fed-ncm", **changes)).data_notes == notes


def test_a_late_sites_own_classes_are_recorded(sites):
    def arrival(name, request, answer):
        if request.kind == "train":
            fleet.away.clear()
        return answer

    fleet = sites.fleet(arrival)
    fleet.away.add("c")
    record = read_record(sites.serve("fed-ncm", fleet, **{"split.ways": 3}))
    assert record.data_notes[1:] == ["The run lacks these classes of site c, so they are left out: class7."]


@pytest.mark.parametrize("listed", [False, True])
def test_one_class_in_two_spellings_is_refused(sites, listed):
    data = sites.own_data()
    for site, name in (("a", "maple tree"), ("b", "maple_tree")):
        for folder in list(data.glob(f"{site}/*/class0")):
            folder.rename(folder.with_name(name))
    classes = ["maple tree", *(f"class{label}" for label in range(1, 8))] if listed else []
    if listed:
        (data / "classes.txt").write_text("\n".join(classes))
    cause = "'maple_tree' of site b is spelt 'maple tree' at site a" if listed else "'maple tree' and 'maple_tree'"
    for start in (lambda: sites.serve("fed-ncm", classes=classes), lambda: sites.simulate("fed-ncm")):
        with pytest.raises(UserError, match=cause):
            start()


def test_the_record_says_that_a_site_tests_on_its_training_images(sites):
    data = sites.own_data()
    shutil.copy(data / "a/train/class1/3.png", data / "a/test/class1/copy.png")
    notes = read_record(sites.serve("fed-ncm", **BRIEF)).data_notes
    assert "Site a: 1 test images are copies of training images, and are left out." in notes


def test_the_images_that_a_server_rebuilds_reach_no_other_site_or_user(sites):
    fleet = sites.fleet(allowed_methods=["lga"])
    directory = sites.serve("lga", fleet, **BRIEF | {"federation.rounds": 2})
    assert len(final_state(directory)["monitor/images"])
    assert not [name for _, message in fleet.sent for name in message.tensors if name.startswith("monitor/")]
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_only_its_owner_can_read_a_sites_state(sites):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    state = sites.folder / "state"
    (state / "a").mkdir(0o755, parents=True)
    (state / "b").mkdir(0o755)
    (state / "b/notes.txt").write_text("not ours")
    shared_mode = mode(state / "b")
    killed_in_task_1(sites, **PRIVATE)
    assert [mode(state / name) for name in HELD] == [0o700, shared_mode, 0o700]
    assert [mode(path) for path in (state / "b").iterdir() if path.is_dir()] == [0o700, 0o700]


def test_a_run_stops_with_its_checkpoint_when_no_site_answers(sites):
    def tamper(name, request, answer):
        return Message(messages.Declined(reason="failed")) if getattr(request, "exchange", 0) == 2 else answer

    with pytest.raises(RunFailed, match="No site gave a usable answer in task 1, round 1"):
        sites.serve("fed-ncm", sites.fleet(tamper))
    assert_equal(sites.serve("fed-ncm"), sites.simulate("fed-ncm"))


def test_a_class_that_no_site_can_test_is_refused_before_training(sites):
    shutil.rmtree(sites.own_data() / "c/test/class7")
    fleet = sites.fleet()
    for start in (lambda: sites.serve("fed-ncm", fleet), lambda: sites.simulate("fed-ncm")):
        with pytest.raises(UserError, match="No site has a test image of the class 'class7'"):
            start()
    assert "train" not in {message.header.kind for _, message in fleet.sent}


def test_deep_images_need_one_range_for_all_sites(sites):
    for path in (sites.own_data() / "a").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 4).save(path)
    with pytest.raises(UserError, match=r"Give the whole run one range"):
        sites.simulate("fed-ncm")
    given = {"data.pixel_range": "0,1023"}
    real = sites.serve("fed-ncm", **given)
    assert_equal(real, sites.simulate("fed-ncm", **given))
    assert read_record(real).provenance["pixel_range"] == [0, 1023]


@pytest.mark.parametrize("method", ["fed-ncm", "fed-dualp"])
def test_under_privacy_nothing_but_noisy_values_depends_on_the_training_images(sites, method):
    def outline(fleet):
        """All that left the sites, but for the values of uploads and the scores of the model."""
        return [
            (name, message.header.model_dump_json(), {key: (t.shape, t.dtype) for key, t in message.tensors.items()})
            for name, message in fleet.received
            if message.header.kind != "scored"
        ]

    fleets, changes = [sites.fleet()], PRIVATE | {"federation.rounds": 1, "federation.base_rounds": 1}
    record = read_record(sites.serve(method, fleets[0], **changes))
    assert any("test images have no noise" in note for note in record.notes)
    assert {count for held in record.holdings.values() for count in held.values()} == {0}
    data = sites.own_data()
    for name in ("class4", "class5"):  # b is left with no training image of task 1, and gains a class of its own
        shutil.rmtree(data / "b/train" / name)
    shutil.copytree(data / "a/train/class0", data / "b/train/secret")
    shutil.rmtree(sites.folder / "state")  # with the privacy that they have spent
    fleets.append(sites.fleet())
    sites.serve(method, fleets[1], **changes)
    assert outline(fleets[0]) == outline(fleets[1])
    # The seed, the download and the images of a are the same, so only the system's entropy can differ.
    first, second = (next(p.tensors for name, p in fleet.received if name == "a" and p.tensors) for fleet in fleets)
    assert any(not torch.equal(first[name], second[name]) for name in first)


def test_under_privacy_a_site_never_draws_noise_twice_for_its_images(sites):
    fleet = sites.fleet(in_exchange("a", 0, lambda answer: Message(messages.Declined(reason="failed"))))
    fleet.clients["a"].answer = lambda p, answer=fleet.clients["a"].answer: (
        Message(messages.Nothing()) if p.header.kind == "finish" else answer(p)
    )
    sites.serve("fed-ncm", fleet, **PRIVATE)
    asked = [message for name, message in fleet.sent if name == "a" and message.header.kind == "train"]
    given = [message for name, message in fleet.received if name == "a" and message.header.kind == "upload"]
    assert [bool(message.tensors) for message in given[:2]] == [True, False]  # though the first was not used

    restarted = sites.client("a")
    assert restarted.answer(asked[-2]).encoded() == given[-2].encoded()
    with pytest.raises(UserError, match="does not hold this site's state"):
        restarted.answer(asked[0])
    other_run = asked[0].header.terms.model_copy(update={"run": "0" * 32})
    with pytest.raises(UserError, match=r"spend privacy\.epsilon again"):
        restarted.answer(Message(messages.Prepare(terms=other_run)))


def uploads_of(fleet):
    return [message for _, message in fleet.received if message.header.kind == "upload"]


def test_a_site_adds_up_the_privacy_of_its_runs_and_stops_at_its_bound(sites):
    def refusal(own, **changes):
        fleet = sites.fleet(own_settings=own, stays=True)
        with pytest.raises(RunFailed, match="No site was ready"):
            sites.serve("fed-ncm", fleet, **BRIEF | changes)
        assert not uploads_of(fleet)
        return fleet.refusals[0]

    sites.serve("fed-ncm", **BRIEF | PRIVATE)
    assert "--set privacy.epsilon=16.0 --set privacy.delta=2e-05" in refusal({}, **PRIVATE)
    assert "spent epsilon 8 and delta 1e-05" in refusal({"privacy.epsilon": 16}, **PRIVATE)  # delta is spent too
    assert "this run has no privacy" in refusal({})
    twice = {"privacy.epsilon": 16, "privacy.delta": 2e-5}
    sites.serve("fed-ncm", sites.fleet(own_settings=twice), **BRIEF | PRIVATE)
    assert "spent epsilon 16" in refusal(twice, **PRIVATE)
    assert read_record(sites.serve("fed-ncm", sites.fleet(own_settings={"privacy.epsilon": 0}), **BRIEF)).notes == []


def test_a_resumed_run_is_charged_once_and_a_replayed_one_is_refused(sites):
    killed_in_task_1(sites, **PRIVATE)
    fleet = sites.fleet()
    assert not any("skipped" in note for note in read_record(sites.serve("fed-ncm", fleet, **PRIVATE)).notes)
    assert len(list(sites.folder.glob("state/a/privacy-spent/*"))) == 1
    with pytest.raises(UserError, match=r"spend privacy\.epsilon again"):  # its journal has gone with the run's end
        sites.client("a").answer(next(message for name, message in fleet.sent if name == "a"))


def test_spent_privacy_is_found_in_its_copy_when_the_state_folder_is_another(sites):
    def fleet():
        return site_lab.DirectFleet({name: sites.client(name, ledger_copy=sites.folder / name) for name in HELD})

    sites.serve("fed-ncm", fleet(), **BRIEF | PRIVATE)
    shutil.rmtree(sites.folder / "state")
    with pytest.raises(RunFailed, match="No site was ready"):
        sites.serve("fed-ncm", again := fleet(), **BRIEF | PRIVATE)
    assert "spent epsilon 8" in again.refusals[0]


def test_a_shared_copy_of_the_ledger_counts_only_for_the_same_images(tmp_path):
    Ledger(tmp_path / "deleted", tmp_path / "copy").charge("run", Spending(epsilon=8, delta=1e-5, files=["a", "b"]))
    ledger = Ledger(tmp_path / "new", tmp_path / "copy")
    assert [one.epsilon for one in ledger.spent("", lambda: ["b", "c"])] == [8]
    assert ledger.spent("", lambda: ["c"]) == ledger.spent("run", lambda: ["b"]) == []


@pytest.mark.parametrize("copy", ["class2/copy.png", "class1/copy.bmp", "class1/copy.png"])
def test_a_private_site_never_counts_one_picture_twice(sites, copy):
    train = sites.own_data() / "a/train"
    (train / copy).parent.mkdir(exist_ok=True)
    if copy.endswith(".png"):
        shutil.copy(train / "class1/3.png", train / copy)
    else:
        Image.open(train / "class1/3.png").save(train / copy)
    sites.serve("fed-ncm", fleet := sites.fleet(), **BRIEF | PRIVATE)
    if copy == "class1/copy.png":  # an identical file of one class is picked once
        assert not fleet.refusals
    else:
        assert "show the same picture" in fleet.refusals[0] and copy in fleet.refusals[0]


def test_a_private_site_refuses_training_images_among_its_test_images(sites):
    data = sites.own_data()
    shutil.copy(data / "a/train/class1/3.png", data / "a/test/class1/copy.png")
    fleet = sites.fleet()
    sites.serve("fed-ncm", fleet, **BRIEF | PRIVATE)
    assert "also training images" in fleet.refusals[0] and "copy.png" in fleet.refusals[0]
    assert {message.header.kind for name, message in fleet.received if name == "a"} == {"declined", "nothing"}


def test_under_privacy_one_file_changes_at_most_one_picked_image(tmp_path):
    data = toy.write_folders(tmp_path / "a", train=8, test=1)
    settings = plan_for("fed-ncm", **PRIVATE, **{"split.base_images": 4}).settings

    def picked():
        scenario = scenario_of_sites(load_dataset("sites", tmp_path, settings.data), settings)
        return {scenario.train_images.name(row) for row in np.concatenate(scenario.train_rows)}

    before = picked()
    assert len(before) == 4 * 4 + 4 * 3
    for path in [*data.glob("train/class0/*"), *data.glob("train/class5/*")]:
        content = path.read_bytes()
        path.unlink()
        after = picked()
        assert before - after <= {str(path)} and len(after) == len(before)
        assert {Path(name).parent for name in after - before} <= {path.parent}
        path.write_bytes(content)
    shutil.copy(first := min(before), Path(first).with_name("z.png"))  # a second copy would double its image's weight
    assert picked() == before


def test_the_noise_covers_a_swapped_image_only_where_a_cap_picks_the_images(sites):
    fleet = sites.fleet()
    sites.serve("fed-ncm", fleet, **BRIEF | {"privacy.epsilon": 0.1, "split.base_images": 0})
    sums = [upload.tensors[SUMS] for upload in uploads_of(fleet) if upload.tensors]
    base, few_shot = (float(torch.cat([one for one in sums if len(one) == ways]).std()) for ways in (4, 2))
    one_image = noise_multiplier(0.1, 1e-5, 1) / 0.95**0.5
    assert (base, few_shot) == pytest.approx((one_image, 2 * one_image), rel=0.2)  # over 5 standard errors


def asked_with(method="lander", **changes):
    asked = plan_for_sites(plan_for(method))
    return asked.model_copy(update={"settings": asked.settings | changes})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("backbone.weights", "weights.pt"),
        ("backbone.weights", "bare-name"),
        ("backbone.cnn_weights", "../model.safetensors"),
        ("backbone.name", "someone/model"),
        ("backbone.name", "local-dir:model"),
        ("backbone.cnn", "~/model"),
        ("method.text_encoder", "someone/encoder"),
        ("data.index_lists", "lists"),
        ("method.vocabulary", ["words/english.txt"]),
    ],
)
def test_a_site_loads_nothing_that_only_the_server_names(key, value):
    with pytest.raises(UserError, match=f"The server sets {key} .* loads no file or model"):
        agreed_plan(asked_with(**{key: value}), {}, [])


def test_a_site_uses_its_own_device_and_its_own_copy_of_the_servers_weights(tmp_path):
    for name, content in (("theirs", b"1"), ("ours", b"1"), ("other", b"2")):
        (tmp_path / f"{name}.safetensors").write_bytes(content)
    asked = plan_for_sites(plan_for("fed-ncm", **{"backbone.weights": str(tmp_path / "theirs.safetensors")}))
    assert str(tmp_path) not in json.dumps(asked.settings)
    ours = str(tmp_path / "ours.safetensors")
    settings = agreed_plan(asked, {"backbone.weights": ours, "device": "cuda:1"}, []).settings
    assert (settings.backbone.weights, settings.device) == (ours, "cuda:1")
    with pytest.raises(UserError, match="but the server's run has"):
        agreed_plan(asked, {"backbone.weights": str(tmp_path / "other.safetensors")}, [])


@pytest.mark.parametrize(
    ("update", "own", "methods", "cause"),
    [
        ({}, PRIVATE, [], "privacy.epsilon=8 and privacy.delta=1e-05, but the server's run has no privacy"),
        ({}, {"shots": 2}, [], "shots=2, but the server's run has 3"),
        ({}, {}, ["fed-ncm"], "not among this site's --methods"),
        ({"method": "their-plugin"}, {}, [], "which this site lacks"),
        ({"method_version": 99}, {}, [], "another version of lander"),
        ({"source_hash": "edited"}, {}, [], "another version of lander"),
        ({"protocol": 0}, {}, [], "another version of ffscil"),
    ],
)
def test_a_site_refuses_a_run_that_its_operator_has_not_allowed(update, own, methods, cause):
    with pytest.raises(UserError, match=cause):
        agreed_plan(asked_with().model_copy(update=update), own, methods)


@pytest.mark.parametrize(
    ("epsilon", "delta", "own", "is_accepted"),
    [
        (4.0, 1e-6, PRIVATE, True),
        (8.0, 1e-5, PRIVATE, True),
        (8.5, 1e-5, PRIVATE, False),
        (8.0, 0.99, PRIVATE, False),
        (8.0, 1e-4, PRIVATE | {"privacy.delta": 1e-3}, True),
        (8.0, 1e-5, PRIVATE | {"privacy.delta": 1e-6}, False),
    ],
)
def test_a_sites_demand_bounds_both_epsilon_and_delta(epsilon, delta, own, is_accepted):
    asked = asked_with("fed-ncm", **{"privacy.epsilon": epsilon, "privacy.delta": delta})
    if is_accepted:
        privacy = agreed_plan(asked, own, []).settings.privacy
        assert (privacy.epsilon, privacy.delta) == (epsilon, delta)
    else:
        with pytest.raises(UserError, match="This site allows at most"):
            agreed_plan(asked, own, [])


def test_a_method_that_reveals_images_needs_the_sites_consent():
    with pytest.raises(UserError, match=r"can rebuild this site's images.* --methods lga"):
        agreed_plan(asked_with("lga"), {}, [])
    assert agreed_plan(asked_with("lga"), {}, ["lga"]).method.name == "lga"
