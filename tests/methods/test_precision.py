"""The precision that "auto" gives a method must not change what the method minimises."""

import json

import pytest
import torch

from ffscil import devices
from ffscil.deploy.opening import load_model
from ffscil.errors import UserError
from ffscil.registry import built_in_methods
from ffscil.runs.migrations import OUTDATED
from ffscil.runs.record import read_record

# The tiny CNNs' training is so erratic that any rounding moves their losses.
ON_THE_VIT = [name for name, entry in built_in_methods().items() if entry.info.backbone == "vit"]


@pytest.fixture(autouse=True)
def device_with_bf16(monkeypatch):
    monkeypatch.setattr(devices, "has_bf16", lambda device: True)


def first_losses(record):
    return next((exchange.losses for exchange in record.exchanges if exchange.losses), {})


@pytest.mark.parametrize("name", ON_THE_VIT)
def test_every_loss_is_near_its_value_in_fp32(lab, name):
    exact, usual = (lab.trace(name, precision=precision).record for precision in ("fp32", "auto"))
    assert first_losses(usual) == pytest.approx(first_losses(exact), rel=0.1, abs=0.01)


@pytest.mark.parametrize(
    ("name", "asked", "dtype"),
    [("fed-cprompt", "auto", torch.float32), ("fed-cprompt", "bf16", torch.bfloat16), ("teen", "auto", torch.bfloat16)],
)
def test_a_run_and_its_models_have_one_precision(lab, cli, tmp_path, name, asked, dtype):
    directory = lab.trace(name, precision=asked).directory
    assert cli("pack", directory, "--out", tmp_path / "packed")[0] == 0
    assert lab.prepare(name, precision=asked).compute.dtype == dtype
    assert [load_model(folder).compute.dtype for folder in (directory, tmp_path / "packed")] == [dtype, dtype]


@pytest.mark.parametrize(
    ("name", "asked", "is_outdated"),
    [("fed-cprompt", "auto", True), ("fed-cprompt", "bf16", False), ("teen", "auto", False)],
)
def test_a_stored_run_whose_loss_bf16_ruined_unasked_opens_but_is_not_reused(lab, name, asked, is_outdated):
    run = lab.prepare(name, precision=asked)
    path = run.execute() / "record.json"
    stored = json.loads(path.read_text())
    stored["provenance"]["precision"] = "bf16"
    path.write_text(json.dumps(stored))

    assert (OUTDATED in read_record(run.directory).variant) == is_outdated
    assert load_model(run.directory).classes
    if is_outdated:
        with pytest.raises(UserError, match="outdated"):
            run.execute()
    else:
        assert run.is_finished()
