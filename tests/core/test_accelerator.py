"""Every method and study on CUDA or MPS. Without either, these are skipped."""

import pytest
import torch

import tiny_clip
import toy
from ffscil import registry
from ffscil.devices import choose_compute
from ffscil.methods.gradnet import GradNet, Solution
from ffscil.runs.record import read_record

pytestmark = pytest.mark.skipif(choose_compute("auto", "auto").device.type == "cpu", reason="no accelerator")
every_method = pytest.mark.parametrize("name", registry.built_in_methods())
THERE = {"device": "auto"}


@every_method
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_learns_the_toy_problem(lab, name, precision):
    # A device draws other random numbers than the CPU, and a tiny CNN does not learn from every start.
    records = (lab.trace(name, **THERE, precision=precision, seed=seed).record for seed in range(3))
    least = 0 if registry.find_method(name).info.needs_pretraining else 70
    assert any(record.provenance["device"] != "cpu" and record.row("strict")[0] >= least for record in records)


@every_method
def test_resumes_to_the_figures_of_an_unbroken_run(lab, name, monkeypatch):
    unbroken, run = lab.trace(name, **THERE, precision="auto"), lab.prepare(name, **THERE, precision="auto")
    assert toy.finish_despite_kills(run, monkeypatch)
    assert toy.outcome(run.directory) == toy.outcome(unbroken.directory)


@every_method
def test_survives_a_harsh_federation(lab, name):
    assert lab.trace(name, **toy.HARSH | THERE).record.never_held


@every_method
@pytest.mark.parametrize(("trained_on", "used_on"), [("auto", "cpu"), ("cpu", "auto")])
def test_a_run_predicts_alike_on_the_other_device(lab, cli, name, trained_on, used_on):
    directory = lab.trace(name, device=trained_on, precision="fp32").directory
    paths = sorted(lab.data.glob("test/*/*.png"))
    here, there = (cli("predict", directory, *paths, "--device", one)[1].split() for one in (trained_on, used_on))
    assert len(here) == len(there) == len(paths) + 1
    assert sum(one != other for one, other in zip(here, there, strict=True)) <= 2  # near ties may round apart


@every_method
def test_goes_on_from_a_base_task_of_the_cpu(lab, name, tmp_path):
    begun, resumed = lab.prepare(name, tmp_path), lab.prepare(name, tmp_path, device=THERE["device"])
    begun.compute_base_task()
    assert resumed.directory == begun.directory and len(read_record(resumed.execute()).sessions) == 3


@pytest.mark.parametrize("study", ["onboarding", "one-round", "fedtpg"])
def test_a_study_runs_its_demo(cli, tmp_path, study):
    words = [study, "--profile", "demo", "--seeds", "0", "--results", tmp_path]
    if study == "fedtpg":
        tiny_clip.write_transformers_clip(tmp_path / "clip")
        words += ["--set", f"clip={tmp_path / 'clip'}"]
    assert cli("sweep", *words)[0] == cli("report", *words, "--out", tmp_path / "out")[0] == 0
    assert list((tmp_path / "out").glob("*.tex"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_a_replayed_graph_gives_each_gradnet_its_own_result_and_gradients():
    with torch.device("cuda"):
        for prototypes in (3, 2, 3, 2):
            gradnet = GradNet(16, 5, 2, 8, gate=0.5)
            inputs = [torch.randn(size) for size in ((prototypes, 16), (prototypes, 5), (20, 16), (20, 5))]
            wanted, found = [inputs[0].requires_grad_(), inputs[2].requires_grad_(), *gradnet.parameters()], []
            for solve in (Solution(gradnet, 4).from_graph, Solution(gradnet, 4)):
                result = solve(*inputs)
                found.append([result.detach(), *map(torch.clone, torch.autograd.grad(result.square().sum(), wanted))])
            torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@every_method
def test_runs_as_its_release_does(lab, name):
    assert len(lab.trace(name, **THERE, precision="auto", follow="release", augment="crop").record.sessions) == 3
