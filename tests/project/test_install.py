"""`make` chooses torch's wheels. Empty wheels in a local folder stand in for PyTorch's index."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest

from paths import ROOT

MAKEFILE = ROOT / "Makefile"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has wheels with CUDA by default")


def write_wheel(index, name, version):
    (folder := index / name).mkdir(parents=True)
    file = f"{name}-{version}-py3-none-any.whl"
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    (folder / "index.html").write_text(f'<!doctype html><a href="{file}">{file}</a>')


@pytest.fixture
def choose(tmp_path):
    """Runs the step on a machine with or without a GPU, and gives its outcome and the packages that it installed."""
    venv.create(tmp_path / ".venv")
    tools = tmp_path / ".venv" / "bin"

    def tool(name, line):
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)

    tool("pip", f'exec "{sys.executable}" -m pip --python "{tools}/python" "$@"')

    def run(offered, *words, gpu=False, elsewhere=()):
        for version in elsewhere:
            write_wheel(tmp_path / version, "torch", version)
        for name in offered:
            write_wheel(tmp_path / "index", name, "9.0+cpu")
        tool("nvidia-smi", "echo 'GPU 0: Some GPU'" if gpu else "echo 'No devices were found'; exit 6")
        # Only the stand-in offers wheels, whatever sources this machine's pip is given.
        environment = {"PATH": f"{tools}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
        environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
        environment["PIP_EXTRA_INDEX_URL"] = " ".join((tmp_path / version).as_uri() for version in elsewhere)
        command = ["make", "-f", MAKEFILE, "cpu-torch", f"TORCH_INDEX={(tmp_path / 'index').as_uri()}", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done, sorted(path.name.partition("-")[0] for path in tmp_path.glob(".venv/lib/*/*/*+cpu.dist-info"))

    return run


@pytest.mark.parametrize(("gpu", "words"), [(False, []), (True, ["TORCH=cpu"])])
def test_the_cpu_wheels_are_taken(choose, gpu, words):
    done, installed = choose(["torch", "torchvision"], *words, gpu=gpu)
    assert done.returncode == 0 and installed == ["torch", "torchvision"] and "TORCH=default" in done.stdout


@pytest.mark.parametrize(("gpu", "words"), [(True, []), (False, ["TORCH=default"])])
def test_the_cpu_wheels_are_left(choose, gpu, words):
    done, installed = choose(["torch", "torchvision"], *words, gpu=gpu)
    assert (done.returncode, done.stdout, installed) == (0, "", [])


@pytest.mark.parametrize("offered", [[], ["torch"]])
def test_an_index_that_lacks_the_wheels_is_no_failure(choose, offered):
    done, installed = choose(offered)
    assert done.returncode == 0 and installed == [] and "the default one is installed" in done.stdout


@pytest.mark.parametrize(("offered", "elsewhere"), [([], ["8.0+cpu", "9.1"]), (["torch", "torchvision"], ["9.1"])])
def test_a_newer_default_wheel_from_another_source_is_not_called_cpu_only(choose, offered, elsewhere):
    done, installed = choose(offered, elsewhere=elsewhere)
    assert done.returncode == 0 and installed == [] and "the default one is installed" in done.stdout


def test_an_unknown_choice_is_refused(choose):
    done, _ = choose([], "TORCH=cuda")
    assert done.returncode == 2 and "auto, cpu or default" in done.stderr
