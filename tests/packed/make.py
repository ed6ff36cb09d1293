"""Makes the fixture of the current packed format: `python tests/packed/make.py`. An existing one is never remade."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import ffscil
import toy
from ffscil.cli.main import main
from ffscil.deploy.pack import FORMAT_VERSION

NAMES = ["amber", "beech", "cobalt", "daisy", "ember", "fjörd"]
NETWORK = {"model_type": "vit", "hidden_size": 16, "intermediate_size": 32, "patch_size": 8}
NETWORK |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def make(out, scratch):
    (out / "images").mkdir(parents=True)
    (scratch / "vit").mkdir()
    (scratch / "vit" / "config.json").write_text(json.dumps(NETWORK))
    settings = toy.settings_for("fed-calib", **{"backbone.name": str(scratch / "vit"), "federation.class_share": 1.0})
    data = toy.write_folders(scratch / "data", NAMES)
    run = ffscil.run("fed-calib", "demo", dataset="folder", data=data, results=scratch, settings=settings)
    main(["pack", str(run), "--out", str(out / "model")])
    random = np.random.default_rng(1)
    for index, colour in enumerate(toy.COLOURS):  # the last two are of no class
        toy.picture(colour, random).save(out / "images" / f"{index}.png")
    with contextlib.chdir(out), open("answers.csv", "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        main(["predict", "model", "images", "--top", "2", "--unknown"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(__file__).absolute().with_name(f"format-{FORMAT_VERSION}"), Path(folder))
