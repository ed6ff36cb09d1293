"""Sweeps on a real Ray cluster of two nodes, on loopback."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

import toy
from ffscil.errors import UserError
from ffscil.sweeps.cluster import LOOPBACK_ONLY, Resources, private_head

# Cluster starts a raylet for each node. They end with this process.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "memory": 4 * 10**9, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
PLUGIN = '''
import os, time
from pathlib import Path
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM

class Stalling(FedNCM):
    """On its first worker, it waits in mid-run to be killed."""
    info = MethodInfo("stalling", order=1)

    def start_task(self, state, task):
        note = Path(NOTE)
        if task.index == 1 and "RAY_JOB_ID" in os.environ and not note.exists():
            note.write_text(str(os.getpid()))
            time.sleep(300)
        return state

class Crashing(FedNCM):
    info = MethodInfo("crashing")

    def end_task(self, state, task):
        raise ZeroDivisionError("a bug")
'''
EXPERIMENT = """
[[variants]]
name = "5-shot"
methods = ["stalling", "crashing", "fed-dualp"]
[[variants]]
name = "1-shot"
methods = ["fed-dualp"]
settings = { shots = 1 }
"""


@pytest.fixture
def address(tmp_path, monkeypatch):
    head = private_head(tmp_path)
    monkeypatch.setenv("RAY_AUTH_TOKEN", head["RAY_AUTH_TOKEN"])
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER],
        env=os.environ | head,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as cluster:
        yield next(line.split()[1] for line in cluster.stdout if line.startswith("address"))


def outcomes(results):
    return {path.parent.name: toy.outcome(path.parent) for path in results.glob("*/record.json")}


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_serial_figures(lab, cli, tmp_path, address):
    assert address.startswith("127.0.0.1:")
    note, plugin, experiment = (tmp_path / name for name in ("pid", "plugin.py", "experiment.toml"))
    plugin.write_text(f"NOTE = {str(note)!r}\n{PLUGIN}")
    experiment.write_text(EXPERIMENT)

    def words(results):
        return ["sweep", *map(str, lab.experiment(experiment, tmp_path / results, "--plugin", plugin))]

    command = [sys.executable, "-m", "ffscil", *words("ray"), "--ray", address]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | LOOPBACK_ONLY, stderr=log) as sweep,
    ):
        while sweep.poll() is None and not (note.exists() and note.read_text()):
            time.sleep(0.2)
        assert note.exists(), (tmp_path / "log").read_text()
        psutil.Process(int(note.read_text())).kill()
    said = (tmp_path / "log").read_text()
    assert sweep.returncode == 1 and "3 of 4 runs finished" in said and "ZeroDivisionError" in said, said
    assert "the base task of 2 runs is ready" in said

    assert cli(*words("serial"))[0] == 1
    assert outcomes(tmp_path / "ray") == outcomes(tmp_path / "serial") and len(outcomes(tmp_path / "ray")) == 3


def test_requests():
    nodes = [{"CPU": 8, "memory": 8e9}, {"CPU": 2, "GPU": 1, "memory": 8e9}]
    assert Resources(1, None, 2).request(nodes, True) == {"num_cpus": 1, "num_gpus": 1, "memory": 2e9}
    assert Resources(4, None, 2).request(nodes, False)["num_gpus"] == 0
    for unmet in (Resources(4, 1, 2), Resources(1, 0, 9)):
        with pytest.raises(UserError, match="which no node has"):
            unmet.request(nodes, True)


def test_mistakes_are_named_before_ray_starts(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for flags, cause in [
            (["--ray", f"127.0.0.1:{unheard.getsockname()[1]}"], "No Ray cluster answers"),
            (["--ray", "head"], "HOST:PORT"),
            (["--cpus", "2"], "Add --ray"),
        ]:
            code, _, said = cli("sweep", "table1", "--profile", "demo", *flags)
            assert code == 2 and cause in said
