"""The commands and the code of docs/using-a-model.md, with handwritten digits as the photos."""

import csv
import glob
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from ffscil.cli.main import build_parser
from paths import ROOT

PAGE = (ROOT / "docs" / "using-a-model.md").read_text()
DIGITS = {"dent": 0, "rust": 1, "scratch": 4, "sound": 7, "crack": 3}
SMALL = ["--set", "backbone.size=56"]  # these words follow the page's `sweep`, `report` and `run`


def commands():
    return [shlex.split(line) for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()]


def save_the_photos():
    digits = load_digits()
    for name, digit in DIGITS.items():
        images = (digits.images[digits.target == digit][::5] * 255 / 16).astype(np.uint8)
        taught = {"new-photos": images[:25:5]} if name == "crack" else {"photos": images[:20]}
        for folder, own in (taught | {"inbox": images[25:29]}).items():
            Path(folder, name).mkdir(parents=True)
            for index, image in enumerate(own):
                Image.fromarray(image).resize((64, 64)).save(Path(folder, name, f"{index}.jpg"))


def classes_by_folder(printed):
    found = {name: [] for name in DIGITS}
    for row in csv.DictReader(io.StringIO(printed)):
        found[Path(row["path"]).parent.name].append(row["class"])
    return found


def test_the_page_has_every_step_in_commands_that_parse():
    own = [words[1:] for words in commands() if words[0] == "ffscil"]
    assert {words[0] for words in own} == {"data", "sweep", "report", "run", "predict", "pack", "learn"}
    assert all(build_parser().parse_args(words).handler for words in own)


@pytest.mark.hub
def test_the_page_leads_from_photos_to_a_packed_model_with_a_new_class(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    save_the_photos()
    printed = {}
    for program, *words in commands():
        expanded = [path for word in words for path in (glob.glob(word) if "*" in word else [word])]
        if program == "python":
            done = subprocess.run([sys.executable, *expanded], capture_output=True, text=True)
            code, out, err = done.returncode, done.stdout, done.stderr
        else:
            code, out, err = cli(*expanded, *(SMALL if words[0] in ("sweep", "report", "run") else []))
        assert code == 0, f"{shlex.join(words)}\n{out}\n{err}"
        printed[" ".join(words)] = out

    (recommendation,) = Path("reports").rglob("recommendation.md")
    assert all(label in recommendation.read_text() for label in ("Fed-NCM", "TEEN", "Fed-Calib"))

    before = classes_by_folder(printed["predict model inbox --unknown"])
    after = classes_by_folder(printed["predict model-2 inbox --unknown"])
    assert before == classes_by_folder(printed["predict runs/fed-calib_* inbox --top 2 --unknown"])
    assert "crack" not in before["crack"] and after["crack"].count("crack") >= 2
    assert sum(after[name].count(name) for name in DIGITS) >= 11  # of 20; chance gives 4
    assert (
        printed["model-onnx/predict_onnx.py inbox --unknown"] == cli("predict", "model-onnx", "inbox", "--unknown")[1]
    )

    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], names)
    assert names["names"] == [answer for folder in sorted(after) for answer in after[folder]]
