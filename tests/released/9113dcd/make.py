"""Makes the fixtures in a new folder. The stored ones are from commit 9113dcd, and must never be made by later code.

With that commit installed: PYTHONPATH=tests python tests/released/9113dcd/make.py tests/released/9113dcd/stored
"""

import contextlib
import csv
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import toy
from ffscil.cli.main import main
from ffscil.federation.checkpoint import Checkpoint
from released import commands, networks  # noqa: F401 (the import registers the networks)
from released.commands import ON_FOLDER, flags

NETWORKS = commands.WEIGHTS | {"backbone.name": "released_vit", "backbone.cnn": "released_resnet"}
RUNS = {
    "fed-calib": {"federation.class_share": 1.0},
    "lander": {},
    "fed-dualp": {"client.proximal": 0.1, "server.optimiser": "adam", "upload.bits": 8},
    "fed-ncm": {"privacy.epsilon": 8.0},
}
# The task and the phase at which each half-finished run is stopped.
STOPS = {"fed-calib": (1, 1), "fed-dualp": (1, 1), "fed-ncm": (1, 1)}
SITE_STOP = (2, 1)
NEW_COLOUR = (240, 130, 20)


def settings(method, **changes):
    return toy.settings_for(method) | NETWORKS | RUNS.get(method, {}) | changes


def command(*words, into=os.devnull):
    with open(into, "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        assert main([str(word) for word in words]) == 0


def run(method, results, **changes):
    command("run", "--method", method, *ON_FOLDER, "--results", results, *flags(settings(method, **changes)))
    (directory,) = Path(results).glob(f"{method}_*")
    return directory


@contextlib.contextmanager
def killed_at(stop, results):
    """Ends the enclosed command once the checkpoint under `results` has reached this task and phase."""
    commit = Checkpoint.commit

    def dying(self, *arguments):
        commit(self, *arguments)
        if self.folder.absolute().is_relative_to(results) and (self.manifest.task, self.manifest.phase) == stop:
            raise toy.Killed

    with mock.patch.object(Checkpoint, "commit", dying), contextlib.suppress(toy.Killed):
        yield
        raise AssertionError(f"The run never reached {stop}.")


def write_photos(out):
    """The wide and tall photos have another class's colour at their ends, so squeezing them changes the answer."""
    random = np.random.default_rng(1)
    (out / "photos").mkdir()
    colours = [*toy.COLOURS, NEW_COLOUR]
    for index, colour in enumerate(colours):
        side = (32, 24, 40)[index % 3]
        photo = Image.new("RGB", (3 * side, side), colours[(index + 3) % 8])
        photo.paste(toy.picture(colour, random, side), (side, 0))
        photo = photo.transpose(Image.Transpose.TRANSPOSE) if index % 2 else photo
        photo.save(out / "photos" / f"{'tall' if index % 2 else 'wide'}{index}.png")
    for index in (0, 5):
        toy.picture(colours[index], random).save(out / "photos" / f"square{index}.png")
    (out / "new" / "orange").mkdir(parents=True)
    for index in range(5):
        toy.picture(NEW_COLOUR, random).save(out / "new" / "orange" / f"{index}.png")
    for name in ("photos", "new"):
        shutil.copytree(out / name, name)


def make_models(out):
    runs = {method: run(method, out / "finished") for method in RUNS}
    for method, stop in STOPS.items():
        with killed_at(stop, out / "half"):
            run(method, out / "half")
    models = out / "models"
    models.mkdir()
    command("pack", runs["fed-calib"], "--out", models / "packed")
    command("learn", models / "packed", "new", "--out", models / "taught")
    # An empty folder is no text encoder, so this run takes its anchors from the fallback.
    Path("no-encoder").mkdir()
    fallback = {"method.text_encoder": "./no-encoder", "method.text_fallback": "random"}
    command("pack", run("lander", "fallen-back", **fallback), "--out", models / "packed-lander")
    (out / "answers").mkdir()
    for name, path in (runs | {path.name: path for path in models.iterdir()}).items():
        unknown = [] if name == "fed-ncm" else ["--unknown"]  # a private run has no calibration
        command("predict", path, "photos", "--top", 2, *unknown, into=out / "answers" / f"{name}.csv")


def make_tables(out):
    for method in RUNS:
        words = [*ON_FOLDER, "--methods", method, *flags(settings(method)), "--results", out / "finished"]
        command("report", "outputs.toml", *words, "--out", f"report-{method}")
        keep_tables(f"report-{method}", out / "tables" / method)
    command("export", "--results", out / "finished", into=out / "export.csv")


def keep_tables(report, folder):
    """Keeps the tables without their captions and notes, which are prose and name this machine's folders."""
    folder.mkdir(parents=True)
    for path in Path(report).glob("*.csv"):
        with path.open() as source, (folder / path.name).open("w") as kept:
            rows = csv.DictReader(source)
            columns = [name for name in rows.fieldnames if name not in ("Setting", "Notes")]
            writer = csv.DictWriter(kept, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def make_tuned(out):
    harness = {key: value for key, value in settings("teen").items() if not key.startswith("method.")}
    words = [*ON_FOLDER, *flags(harness)]
    # All trials tie on the toy images, so only a fixed setting makes the choice differ from the preset.
    search = ["--set", "method.shift=0.5", "--trials", 3, "--results", "trials"]
    command("tune", "--method", "teen", *words, *search, "--out", out / "tuned.json")
    words += ["--tuned", out / "tuned.json", "--results", out / "tuned"]
    command("run", "--method", "teen", *words)
    command("report", "outputs.toml", "--methods", "teen", *words, "--out", "report-tuned")
    keep_tables("report-tuned", out / "tables" / "teen")


def make_site(out):
    """The site is left waiting for a server that was killed, and ends with this process."""
    own = settings("uopp", **{"federation.clients_per_round": 1})
    address = commands.free_address()
    site = commands.in_thread(main, commands.site(address, "unbroken-state"))
    command(*commands.serve(address, out / "site" / "finished", own))
    assert site.result(commands.PATIENCE) == 0
    commands.in_thread(main, commands.site(address, str(out / "site" / "state")))
    with killed_at(SITE_STOP, out / "site" / "half"):
        command(*commands.serve(address, out / "site" / "half", own))


def make(out):
    out.mkdir(parents=True)
    commands.bring_inputs(Path())
    for step in (write_photos, make_models, make_tables, make_tuned, make_site):
        step(out)
    for path in [*out.rglob("*.lock"), *out.rglob("local-paths.json")]:  # the latter names this machine's folders
        path.unlink()
    for path in list(out.rglob(".base-tasks")):
        shutil.rmtree(path)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FFSCIL_CACHE": f"{scratch}/cache", "FFSCIL_FEATURE_CACHE_MB": "0", "HF_HUB_OFFLINE": "1"}
        os.chdir(scratch)
        make(target)
