"""Makes the fixtures in a new folder. The stored ones are from commit ce1fe4e, and must never be made by later code.

git clone . /tmp/release && git -C /tmp/release checkout ce1fe4e
.venv/bin/pip install --no-deps --target /tmp/site /tmp/release
PYTHONPATH=/tmp/site:/tmp/release/tests .venv/bin/python tests/released/make.py tests/released/stored
"""

import csv
import json
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import interface
import networks
import numpy as np
import torch
from safetensors.torch import save_file

import toy
from ffscil.cli.main import main
from ffscil.federation.checkpoint import Checkpoint
from ffscil.plan import plan_run
from ffscil.registry import built_in_methods
from ffscil.runs.predict import predict_files
from ffscil.runs.runner import prepare

NETWORKS = {
    "backbone.name": "released_vit",
    "backbone.weights": "vit.safetensors",
    "backbone.cnn": "released_resnet",
    "backbone.cnn_weights": "cnn.safetensors",
}
# The task and the phase before which each half-finished run is stopped.
STOPS = {"uopp": (2, 1), "fed-dualp": (2, 1), "fed-calib-lora": (0, 2), "fed-calib": (1, 1), "fed-s3c": (2, 1)}
SECOND_SEED = ("uopp", "fed-ncm")
STUDY = {"arriving": 2, "rounds": 5, "width": 32, "bottleneck": 4, "grid_side": 1}
STUDY |= {"lwf_weights": [1.0], "ewc_weights": [1.0]}
OUTPUTS = """
[[outputs]]
name = "accuracy"
kind = "sessions"

[[outputs]]
name = "harmonic"
kind = "sessions"
metrics = ["harmonic"]

[[outputs]]
name = "summary"
kind = "summary"

[[outputs]]
name = "costs"
kind = "costs"
"""


def command(*words):
    assert main([str(word) for word in words]) == 0


def planned(method, seed=0):
    return plan_run(method, "demo", "folder", toy.settings_for(method) | NETWORKS | {"seed": seed})


def stop_half_way(run, stop):
    def observe(history):
        manifest = Checkpoint(run.checkpoint_dir, torch.device("cpu")).manifest
        if (manifest.task, manifest.phase) == stop:
            raise toy.Killed

    try:
        run.execute(observe=observe)
    except toy.Killed:
        return
    raise AssertionError(f"{run.plan.title} never reached {stop}")


def make_runs(out):
    toy.write_folders(Path("images"))
    with zipfile.ZipFile(out / "images.zip", "w") as archive:
        for path in sorted(Path("images").rglob("*.png")):
            archive.write(path)
    torch.manual_seed(0)
    for name, network in (("vit", networks.released_vit()), ("cnn", networks.released_resnet())):
        save_file(network.state_dict(), f"{name}.safetensors")
        shutil.copy(f"{name}.safetensors", out)
    images = [str(path) for path in sorted(Path("images/test").rglob("*.png"))]
    answers = {}
    for method in built_in_methods():
        for seed in (0, 1) if method in SECOND_SEED else (0,):
            directory = prepare(planned(method, seed), "images", out / "finished").execute()
            answers[directory.name] = " ".join(predict_files(directory, images))
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    for method, stop in STOPS.items():
        stop_half_way(prepare(planned(method), "images", out / "half"), stop)


def make_tables(out):
    """One experiment for each method, since each ran with its own values of the settings that methods share."""
    (out / "outputs.toml").write_text(OUTPUTS.lstrip())
    tables = {}
    for method in built_in_methods():
        settings = {key: value for key, value in planned(method).flat.items() if key != "seed" and value != ""}
        words = ["--profile", "demo", "--dataset", "folder", "--methods", method, *toy.flags(settings)]
        command("report", out / "outputs.toml", *words, "--results", out / "finished", "--out", f"report-{method}")
        tables[method] = read_tables(Path(f"report-{method}"))
    command("audit", "--results", out / "finished", "--out", "audit")
    tables["audit"] = read_tables(Path("audit"))
    return tables


def read_tables(folder):
    """Without the caption, which each row repeats."""
    tables = {path.stem: list(csv.DictReader(path.open())) for path in sorted(folder.glob("*_ci.csv"))}
    return {name: [{k: v for k, v in row.items() if k != "Setting"} for row in rows] for name, rows in tables.items()}


def write_blobs(path, classes, count, seed, labelled):
    labels = np.repeat(classes, count)
    values = np.random.default_rng(seed).normal(10 * np.eye(6)[labels], 0.5).round(3).tolist()
    rows = [[f"f{number}" for number in range(6)], *values]
    if labelled:
        rows = [[*row, name] for row, name in zip(rows, ["label", *(f"c{label}" for label in labels)], strict=True)]
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def make_study(out):
    write_blobs(out / "study.csv", range(5), 60, 0, labelled=True)
    write_blobs(out / "site.csv", [0, 1, 2, 4, 4, 4], 8, 2, labelled=False)
    words = ["onboarding", "--profile", "demo", "--seeds", "0", "--data", out / "study.csv"]
    words += ["--results", out / "finished", *toy.flags(STUDY)]
    command("sweep", *words)
    command("report", *words, "--out", "study")
    (bundle,) = (out / "finished").rglob("bundle.safetensors")
    command("onboard", bundle, out / "site.csv", "--out", "joined")
    shutil.copy("joined/answers.csv", out / "site-answers.csv")
    shutil.rmtree(bundle.parent / "checkpoint")
    return read_tables(Path("study"))


def make(out):
    out.mkdir(parents=True)
    make_runs(out)
    tables = make_tables(out) | {"onboarding": make_study(out)}
    (out / "tables.json").write_text(json.dumps(tables) + "\n")
    (out / "interface.json").write_text(json.dumps(interface.describe()) + "\n")
    for path in [*out.rglob(".lock"), *out.rglob("local-paths.json")]:  # the latter names this machine's folders
        path.unlink()
    for path in list(out.rglob(".base-tasks")):
        shutil.rmtree(path)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FFSCIL_CACHE": f"{scratch}/cache", "FFSCIL_FEATURE_CACHE_MB": "0"}
        os.chdir(scratch)
        make(target)
