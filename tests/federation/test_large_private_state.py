"""A large private state waits in memory, and is written only with a commit that is due."""

import pytest

import toy
from ffscil.federation import checkpoint
from ffscil.federation.checkpoint import Checkpoint


@pytest.fixture
def gradnets_written(lab, monkeypatch):
    lab.trace("uopp")  # the run to compare with, in which every state is written
    monkeypatch.setattr(checkpoint, "LARGE_PRIVATE_BYTES", 1000)
    written, write = [], Checkpoint._write

    def counting_write(self, tensors):
        if "gradnet/gate" in tensors:
            written.append(tensors)
        return write(self, tensors)

    monkeypatch.setattr(Checkpoint, "_write", counting_write)
    return written


def test_a_quick_run_never_writes_it(lab, gradnets_written):
    assert toy.outcome(lab.prepare("uopp").execute()) == toy.outcome(lab.trace("uopp").directory)
    assert not gradnets_written


@pytest.mark.parametrize(("limit", "value"), [("MOST_WAITING_SECONDS", 0), ("MOST_WAITING_BYTES", 250_000)])
def test_past_a_limit_it_is_written_and_the_run_resumes_exactly(lab, gradnets_written, monkeypatch, limit, value):
    monkeypatch.setattr(checkpoint, limit, value)
    run = lab.prepare("uopp")
    assert toy.finish_despite_kills(run, monkeypatch) and gradnets_written
    assert toy.outcome(run.directory) == toy.outcome(lab.trace("uopp").directory)
