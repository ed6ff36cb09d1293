"""File systems without locks, damaged checkpoints, and what Ray's workers and Slurm's steps are given."""

import errno
import fcntl
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import toy
from ffscil.backbones.cache import FeatureStore
from ffscil.errors import UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.io import locks
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.runs.identity import RunBusy
from ffscil.sweeps import cluster, ray
from ffscil.tools import doctor
from paths import ROOT

CPU = torch.device("cpu")
KILLED_ON_ANOTHER_NODE = """
import os, socket, sys
socket.gethostname = lambda: "node1"
from filelock import SoftFileLease
lease = SoftFileLease(sys.argv[1], lease_duration=float(sys.argv[2]))
lease.acquire()
os._exit(9)
"""


@pytest.fixture
def refuse_locks(monkeypatch):
    def with_error(code=errno.ENOSYS):
        def flock(*_):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(fcntl, "flock", flock)
        monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)

    return with_error


def give_up():
    raise RunBusy


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_second_holder_is_still_kept_out(refuse_locks, tmp_path, code):
    refuse_locks(code)
    (path := tmp_path / ".lock").touch()  # as a machine with locks leaves it
    with locks.file_lock(path, give_up), pytest.raises(RunBusy), locks.file_lock(path, give_up):
        pass
    with locks.file_lock(path, give_up):
        assert (tmp_path / ".lock.lease").exists()
    assert list(tmp_path.iterdir()) == [path]


def test_a_waiter_gets_the_lease_after_its_holder(refuse_locks, tmp_path):
    refuse_locks()
    order, is_waiting = [], threading.Event()

    def second():
        with locks.file_lock(tmp_path / ".lock", is_waiting.set):
            order.append("second")

    with locks.file_lock(tmp_path / ".lock"):
        (thread := threading.Thread(target=second)).start()
        is_waiting.wait()
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_job_requeued_on_another_node_resumes_to_the_same_figures(lab, refuse_locks, tmp_path, capsys):
    unbroken = toy.outcome(lab.prepare("fed-ncm", tmp_path / "unbroken").execute())
    refuse_locks()
    run = lab.prepare("fed-ncm", tmp_path / "requeued")
    run.compute_base_task()
    lease = run.directory / ".lock.lease"
    subprocess.run([sys.executable, "-c", KILLED_ON_ANOTHER_NODE, lease, str(locks.LEASE_SECONDS)])
    assert toy.outcome(run.execute()) == unbroken
    said = capsys.readouterr().err
    assert f"a process on node1 left {lease}" in said and "resuming at" in said and not lease.exists()


def test_a_process_that_lost_its_lease_commits_nothing(refuse_locks, tmp_path):
    refuse_locks()
    checkpoint = Checkpoint(tmp_path / "checkpoint", CPU)
    with locks.file_lock(tmp_path / ".lock"):
        checkpoint.commit({"w": torch.ones(1)}, 0, 1)
        (tmp_path / ".lock.lease").unlink()
        with pytest.raises(UserError, match="has lost the lock"):
            checkpoint.commit({"w": torch.zeros(1)}, 0, 2)
    assert Checkpoint(checkpoint.folder, CPU).state()["w"] == 1


def test_another_error_of_a_lock_names_the_lock(lab, refuse_locks, tmp_path):
    refuse_locks(errno.EIO)
    with pytest.raises(UserError, match=r"Cannot take the lock .*\.lock: .*Input/output"):
        lab.prepare("fed-ncm", tmp_path).execute()


def test_the_feature_cache_and_the_doctor_name_missing_locks(refuse_locks, tmp_path, monkeypatch, capsys):
    refuse_locks(errno.ENOLCK)
    monkeypatch.setenv("FFSCIL_FEATURE_CACHE_MB", "1")
    for name in ("frozen", "adapted"):
        FeatureStore(name, "", tmp_path).write({b"key": torch.ones(2)})
    assert capsys.readouterr().err.count("has no locks") == 1 and not list(tmp_path.iterdir())
    finding = doctor.locks(tmp_path)
    assert finding.status == "warning" and "lease" in finding.detail


def sealed(content):
    return json.dumps({"format_version": 1, "checksum": hash_json(content), "content": content}).encode()


def test_a_damaged_manifest_is_named(tmp_path):
    Checkpoint(tmp_path, CPU).commit({"w": torch.ones(1)}, 0, 1)
    whole = (manifest := tmp_path / "manifest.json").read_bytes()
    damaged = [whole[:length] for length in range(0, len(whole), 7)]
    damaged += [
        b"[]",
        b"null",
        b"\xff\xfe\x00",
        b'{"format_version": "1"}',
        whole.replace(b'"phase": 1', b'"phase": 2'),
    ]
    for depth in (500, 990, 100_000):
        nested = b"[" * depth + b"]" * depth
        damaged += [nested, b'{"format_version": 1, "checksum": "", "content": ' + nested + b"}"]
    damaged += [sealed([]), sealed({"task": -1}), sealed({"state": ["gone"]}), sealed({"state": ["\0"]})]
    for content in damaged:
        manifest.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            Checkpoint(tmp_path, CPU).verify()


class InProcessRay:
    """Runs each task at once, in the environment of a node that has a GPU and none of the driver's variables."""

    def __init__(self, monkeypatch, gpus=1):
        self.monkeypatch, self.gpus, self.jobs = monkeypatch, gpus, []

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 1, "GPU": self.gpus, "memory": 9e9}}]

    def remote(self, **_):
        return lambda work: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=self.run))

    def run(self, job):
        with self.monkeypatch.context() as node:
            node.delenv("FFSCIL_DATA", raising=False)
            node.chdir("/")
            self.jobs.append(job)
            self.outcome = ray.work(job)
        return len(self.jobs)

    def wait(self, tasks, num_returns):
        return tasks[:1], tasks[1:]

    def get(self, task):
        return self.outcome


def sweep_on(nodes, run, data, gpus):
    driver = ray.Driver(nodes, data, cluster.Resources(1, gpus, 1), lambda run: run.directory)
    driver.sweep([run])
    assert driver.failures == [] and run.is_finished()


def test_workers_use_the_drivers_data_variable(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(lab.data).parent)
    monkeypatch.setenv("FFSCIL_DATA", Path(lab.data).name)
    sweep_on(InProcessRay(monkeypatch), lab.prepare("fed-ncm", tmp_path), None, None)


def test_a_worker_keeps_its_own_cache_and_its_own_data_where_it_lacks_the_drivers(tmp_path, monkeypatch):
    def environment(**folders):
        return ray.worker_environment(SimpleNamespace(folders=folders, has_gpu=True))

    assert environment(FFSCIL_DATA=str(tmp_path / "absent"), FFSCIL_CACHE=str(tmp_path)) == {}
    monkeypatch.delenv("FFSCIL_CACHE")
    with cluster.environment_with(environment(FFSCIL_CACHE=str(tmp_path))):
        assert data_dir(None) == tmp_path / "data"


def test_with_no_gpu_asked_for_a_run_leaves_a_visible_gpu_alone(lab, tmp_path, monkeypatch):
    run, nodes = lab.prepare("fed-ncm", tmp_path, device="auto"), InProcessRay(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    sweep_on(nodes, run, str(lab.data), 0)
    assert json.loads((run.directory / "record.json").read_text())["provenance"]["device"] == "cpu"
    assert ray.worker_environment(nodes.jobs[0])["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_no_gpu_and_a_gpu_device_contradict_each_other(lab, cli, tmp_path, flags):
    words = lab.experiment("table1", tmp_path, "--methods", "fed-ncm")
    code, _, said = cli("sweep", *words, "--set", "device=cuda", "--ray", "local", "--gpus", "0", *flags)
    assert code == 2 and "--gpus 0 runs on the CPU" in said


@pytest.mark.parametrize("memory", [{"SLURM_MEM_PER_NODE": "10240"}, {"SLURM_MEM_PER_CPU": "2560"}])
def test_a_local_cluster_keeps_to_its_slurm_job(monkeypatch, memory):
    monkeypatch.setattr(os, "environ", {})
    assert cluster.local_limits() == {}
    os.environ.update(memory, SLURM_CPUS_ON_NODE="4")
    assert cluster.local_limits() == {"num_cpus": 4, "object_store_memory": 2 * 2**30, "_memory": 8 * 2**30}


def test_the_slurm_example_passes_on_its_cpus_and_memory():
    page = (ROOT / "docs/cluster.md").read_text()
    script = re.search(r"#!/bin/bash\n.*?(?=```)", page, re.DOTALL)[0]
    cpus, gigabytes = re.search(r"--cpus-per-task=(\d+).*--mem=(\d+)G", script).groups()
    stand_ins = 'srun() { echo "$*"; }\n' + "".join(
        f"{name}() {{ :; }}\n" for name in ("source", "sleep", "ffscil", "openssl")
    )
    job = {"SLURM_CPUS_PER_TASK": cpus, "SLURM_MEM_PER_NODE": str(int(gigabytes) * 1024), "SLURM_JOB_NUM_NODES": "4"}
    job["SLURMD_NODENAME"] = "node1"
    steps = subprocess.check_output(["bash", "-uc", f"{stand_ins}{script}wait"], env=os.environ | job, text=True)
    assert len(steps.splitlines()) == 2
    for step in steps.splitlines():
        slurm, ray = step.split(" ray start ")
        assert f"--cpus-per-task={cpus}" in slurm and f"--num-cpus {cpus}" in ray
        assert sum(map(int, re.findall(r"memory (\d+)", ray))) == pytest.approx(0.85 * int(gigabytes) * 2**30)
