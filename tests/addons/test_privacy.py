"""The privacy add-on: its sensitivity, its noise, its accounting, and all that it lets leave a site."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import kstest, norm

import toy
from ffscil.addons import privacy
from ffscil.addons.chain import add_ons_for
from ffscil.addons.hooks import Merge
from ffscil.addons.noise import (
    COUNTS,
    GRAM,
    SUMS,
    clipped_statistics,
    deviations,
    noise_multiplier,
    noisy,
    pooled_report,
)
from ffscil.devices import Compute
from ffscil.errors import RunFailed, UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.site import Site
from ffscil.images.dataset import ArrayImages
from ffscil.method import LocalData, Method, Phase, Shape, Task, Update, Upload
from ffscil.runs.record import read_record
from ffscil.settings import RunSettings, nest

CPU = Compute(torch.device("cpu"), torch.float32)
TASKS = [Task(0, 0, 2, rounds=2, shared_images=False), Task(1, 2, 3, rounds=2, shared_images=False)]
TRAINING, REPORTING = Phase(TASKS[0], 0), Phase(TASKS[0], 0, "statistics")
SHORT = {
    "split.few_shot_tasks": 1,
    "split.base_images": 4,
    "federation.base_rounds": 2,
    "split.test_images": 2,
    "evaluation.released": False,
}
WIDE = 20_000


class Telling(Method):
    """It moves its weights by (3, 4, 0, ...) for each image, and tells all that it can."""

    def initial_state(self):
        return {"w": torch.ones(WIDE), "bn.running_var": torch.ones(1)}

    def phases(self, task):
        return [Phase(task, index, name) for index in range(task.rounds) for name in ("statistics", "train")]

    def client_update(self, message, private, data, phase):
        size = torch.tensor(float(len(data)))
        w = message["w"].clone()
        w[:2] += size * torch.tensor([3, 4]) + private.get("kept", 0)
        upload = {"w": w, "bn.running_var": size[None], "samples": size}
        return Update(upload, {"kept": size}, {"size": float(size)}, len(data))

    def describe_upload(self, phase):
        if phase.name == "train":
            return Upload(trained=["*"], weight="samples")
        return Upload(features=lambda message, images: images[:, :2, 0, 0].float(), gram=True)

    aggregate = predict = None


def site_of(folder, kind=Telling, is_real=False, **given):
    method = kind(None, Shape(["a", "b", "c"], TASKS, 1, True, "none"), None)
    settings = {f"privacy.{key}": value for key, value in ({"epsilon": 8.0} | given).items()}
    add_ons = add_ons_for(method, RunSettings(**nest(settings | {"split.base_classes": 2, "split.ways": 1})))
    return Site(method, Checkpoint(folder, CPU.device), CPU, 0, 0, is_real, add_ons=add_ons)


def answer(site, phase, *labels):
    """Every image has the features (3, 4)."""
    pixels = ArrayImages(np.array([[[[3, 4, 0]]]], np.uint8))
    data = LocalData.from_rows(0, torch.tensor(labels, dtype=torch.int64), pixels, np.zeros(len(labels), int))
    return site.reply(site.steps.initial_state(), phase, data)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(privacy, "noise_multiplier", lambda *budget: 0.0)


@pytest.mark.parametrize(("epsilon", "releases"), [(0.05, 1), (1, 3), (8, 1), (8, 48), (512, 1)])
def test_the_noise_meets_the_exact_bound_of_the_gaussian_mechanism(epsilon, releases):
    def exact_delta(multiplier):  # Balle and Wang, 2018; k Gaussian releases are one with 1 / sqrt(k) of the noise
        mu = releases**0.5 / multiplier
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))

    multiplier = noise_multiplier(epsilon, 1e-5, releases)
    assert exact_delta(multiplier) <= 1e-5 < exact_delta(0.8 * multiplier)


def test_the_noise_is_gaussian():
    draws = noisy(torch.full((WIDE,), 5.0), 2.0, np.random.default_rng(0).bytes)
    assert kstest(draws, norm(5, 2).cdf).pvalue > 0.05
    assert all(noisy(torch.zeros(1), 1.0, lambda count, b=byte: b * count).isfinite() for byte in (b"\0", b"\xff"))


def test_statistics_by_hand():
    features = torch.tensor([[3.0, 4.0], [0.0, 0.5], [math.nan, 0.0]])
    statistics = clipped_statistics(features, torch.tensor([7, 7, 5]), [5, 6, 7], clip=1.0, gram=True)
    assert statistics[SUMS].flatten().tolist() == pytest.approx([0, 0, 0, 0, 0.6, 1.3])
    assert statistics[COUNTS].tolist() == [1, 0, 2]
    assert statistics[GRAM].tolist() == pytest.approx([0.36, 0.48, 0.64 + 0.25])


@pytest.mark.parametrize("gram", [False, True])
@pytest.mark.parametrize("clip", [0.1, 1.0, 30.0])
def test_one_image_moves_the_statistics_by_at_most_one_noise_over_the_multiplier(clip, gram):
    noise, shifts = deviations(2.0, clip, gram), []
    for extra in [*(torch.randn(20, 5) * torch.logspace(-3, 6, 20)[:, None]), 1e3 * torch.eye(5)[0]]:
        features, labels = torch.cat([torch.randn(6, 5), extra[None]]), torch.randint(3, (7,))
        fewer, more = (clipped_statistics(features[:n], labels[:n], [0, 1, 2], clip, gram) for n in (6, 7))
        shifts.append(privacy.length({name: (more[name] - fewer[name]) / noise[name] for name in more}))
    assert max(shifts) == pytest.approx(1 / 2.0)


@pytest.mark.parametrize("gram", [False, True])
def test_the_noise_for_swaps_covers_any_image_in_place_of_another(gram):
    noise, labels = deviations(2.0, 3.0, gram, swaps=True), torch.tensor([0])
    images = [*(1e3 * torch.randn(20, 1, 2)), torch.tensor([[9.0, 0]]), torch.tensor([[-9.0, 0]])]
    alone = [clipped_statistics(image, labels, [0], 3.0, gram) for image in images]
    shifts = [privacy.length({name: (a[name] - b[name]) / noise[name] for name in a}) for a in alone for b in alone]
    assert 0.85 / 2.0 < max(shifts) <= 1 / 2.0


def test_the_server_pools_reports_into_statistics_that_some_images_could_have():
    report = {"classes": torch.tensor([4]), SUMS: torch.tensor([[2.0, 0.0]]), GRAM: torch.tensor([54.0, 0.0, -1.0])}
    reports = [report | {COUNTS: torch.tensor([count])} for count in (2.6, -0.7)]
    pooled = pooled_report(reports, {GRAM: 1.0}, clip=10.0)
    assert pooled["counts"].tolist() == [2] and pooled["means"].tolist() == [[2, 0]]
    # The scatter is diag(108 - 8, -2), and the noise's edge is 2 * sqrt(2 reports * 2 features) = 4.
    assert pooled["gram"].tolist() == pytest.approx([108, 0, 4])
    # Two features of length 26^0.5 have a scatter whose trace is at most 52, which is half of 100 + 4.
    assert pooled_report(reports, {GRAM: 1.0}, clip=26**0.5)["gram"].tolist() == pytest.approx([8 + 50, 0, 2])


def test_an_update_is_clipped_and_all_beside_it_is_constant(tmp_path, no_noise):
    reply = answer(site_of(tmp_path, clip=0.5), TRAINING, 0, 0, 1)
    assert reply.message["w"][:3].tolist() == pytest.approx([1.3, 1.4, 1])
    assert reply.message["samples"] == 1 and reply.message["bn.running_var"] == 1
    assert (reply.losses, reply.trained_values) == ({}, WIDE)


def test_the_server_cuts_the_mean_change_to_the_bound(tmp_path):
    messages = [{"w": torch.tensor([7.0, 1.0])}, {"w": torch.tensor([1.0, 9.0])}]  # their mean change is (3, 4)
    cut = site_of(tmp_path).add_ons.at_server(messages, Merge({"w": torch.ones(2)}, TRAINING, {}))
    assert ((cut[0]["w"] + cut[1]["w"]) / 2).tolist() == pytest.approx([1.6, 1.8])


def test_an_update_s_noise_is_for_twice_the_bound_and_all_of_the_task_s_releases(tmp_path):
    noise = answer(site_of(tmp_path, clip=3.0), TRAINING, 0).message["w"][2:] - 1
    assert float(noise.std()) == pytest.approx(2 * 3 * noise_multiplier(8, 1e-5, releases=2 + 1), rel=0.02)


@pytest.mark.parametrize("phase", [TRAINING, REPORTING])
def test_a_reply_s_form_does_not_depend_on_the_images(tmp_path, phase):
    def form(*labels):
        reply = answer(site_of(tmp_path / str(labels), is_real=True), phase, *labels)
        parts = {name: t.shape if t.is_floating_point() else t.tolist() for name, t in reply.message.items()}
        return replace(reply, message=parts)

    assert form() == form(0) == form(0, 1, 1) and form().message


def test_a_real_site_hides_that_its_training_diverged(tmp_path, no_noise):
    class Diverging(Telling):
        describe_upload = Telling.describe_upload

        def client_update(self, message, private, data, phase):
            return Update({"w": message["w"] * math.nan})

    assert (answer(site_of(tmp_path, Diverging, is_real=True), TRAINING, 0).message["w"] == 1).all()
    with pytest.raises(RunFailed, match="NaN"):
        answer(site_of(tmp_path / "simulated", Diverging), TRAINING, 0)


@pytest.mark.parametrize(("phase", "name"), [(TRAINING, "w"), (REPORTING, SUMS)])
@pytest.mark.parametrize("is_real", [False, True])
def test_only_a_simulation_s_noise_follows_from_the_seed(tmp_path, phase, name, is_real):
    first, second = (answer(site_of(tmp_path / run, is_real=is_real), phase, 0).message[name] for run in "ab")
    assert torch.equal(first, second) != is_real


def test_a_site_gives_no_more_than_was_planned(tmp_path, no_noise):
    site = site_of(tmp_path, clip=100.0)
    assert answer(site, REPORTING, 0).message[SUMS].tolist() == [[3, 4], [0, 0]]
    answer(site, TRAINING, 0)
    for passed in (TRAINING, REPORTING):
        with pytest.raises(RunFailed, match="would spend more"):
            answer(site, passed, 0)
    assert answer(site, replace(REPORTING, round=1), 0).message == {}
    # What the method kept counts in its own task, and not in the next.
    assert answer(site, replace(TRAINING, round=1), 0).message["w"][0] == 1 + 3 + 1
    assert answer(site, Phase(TASKS[1], 0), 2).message["w"][0] == 1 + 3


def test_what_is_not_declared_is_refused(tmp_path):
    class Unsaid(Telling):
        describe_upload = Method.describe_upload

    class OwnUpdate(Telling):
        def client_update(self, message, private, data, phase):
            return Update({})

    class Forgetful(Telling):
        def describe_upload(self, phase):
            return Upload(trained=["*"])

    class Keeping(Telling):
        def describe_upload(self, phase):
            return Upload()

    for kind, reason in ((Unsaid, "does not say what"), (OwnUpdate, "its own client_update"), (Keeping, "only keep")):
        with pytest.raises(UserError, match=reason):
            site_of(tmp_path, kind)
    with pytest.raises(UserError, match="uploaded tensor 'samples'"):
        answer(site_of(tmp_path, Forgetful), TRAINING, 0)


@pytest.mark.parametrize(
    ("name", "images"),
    [("fed-ncm", "shared"), ("fed-ncm", "even"), ("fed-calib", "shared"), ("target", "shared"), ("fed-s3c", "even")],
)
def test_no_image_enters_more_releases_than_are_accounted(lab, monkeypatch, name, images):
    settings = {"privacy.epsilon": 8, "federation.base_images": images, "backbone.cnn_statistics": "frozen"}
    if name in ("target", "fed-s3c"):
        settings |= {"base_epochs": 1}
    run = lab.prepare(name, **SHORT | settings | {"federation.rounds": 1})
    entered, reply = Counter(), Site.reply

    def counting(site, download, phase, data):
        given = reply(site, download, phase, data)
        if "classes" in given.message:
            data = data.subset(torch.isin(data.labels, given.message["classes"]))
        if given.message:
            entered.update((phase.task, row) for row in data._rows)
        return given

    monkeypatch.setattr(Site, "reply", counting)
    record = read_record(run.execute())
    method, partition = run.assemble()
    (add_on,) = add_ons_for(method, run.plan.settings, partition).chain
    assert all(times <= add_on.releases(task).most for (task, _), times in entered.items())
    assert {task for task, _ in entered} == set(record.shape.tasks)
    if name in ("fed-ncm", "fed-calib"):
        assert {add_on.releases(task).most for task in record.shape.tasks} == {1}
    assert not any(exchange.losses for exchange in record.exchanges)


@pytest.mark.parametrize("name", ["fed3r", "fed-calib"])
def test_without_noise_or_clipping_the_statistics_are_the_method_s_own(lab, no_noise, name):
    runs = lab.prepare(name, **SHORT), lab.prepare(name, **SHORT, **{"privacy.epsilon": 8, "privacy.clip": 1e3})
    plain, private = (Checkpoint(run.execute() / "checkpoint", CPU.device).state() for run in runs)
    for key in plain.keys() & {"means", "counts", "sums", "gram", "moments/gram"}:
        torch.testing.assert_close(private[key], plain[key], atol=1e-3, rtol=1e-4)


def test_a_private_run_resumes_to_the_same_bits(lab, monkeypatch):
    settings = SHORT | {"privacy.epsilon": 8, "upload.bits": 8, "server.optimiser": "momentum", "client.proximal": 0.1}
    unbroken, killed = lab.prepare("fed-dualp", **settings).execute(), lab.prepare("fed-dualp", **settings)
    assert toy.finish_despite_kills(killed, monkeypatch)
    assert toy.outcome(killed.directory) == toy.outcome(unbroken)
