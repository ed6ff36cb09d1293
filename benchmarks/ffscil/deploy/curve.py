"""A finished model's accuracy against the test batch size, which only `ffscil audit` shows."""

from pathlib import Path

from ffscil.backbones.loading import keep_on_disk
from ffscil.deploy.opening import load_model
from ffscil.errors import UserError
from ffscil.images.dataset import Dataset
from ffscil.io.files import require_writable
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.scenario import build_scenario
from ffscil.registry import showing_plugin_errors
from ffscil.runs.record import Record, amending, read_record
from ffscil.settings import harness_settings


def add_curve(directory: Path, dataset: Dataset) -> Record:
    """Add the curve to the last session of the run's record, in which nothing else changes, and give that record."""
    require_writable(directory, "--results")
    record, model = read_record(directory), load_model(directory)
    settings = harness_settings(record.settings | model.local_paths)
    scenario = build_scenario(dataset, settings)
    if scenario.split_hash() != record.provenance["split_hash"]:
        raise UserError("Its test images cannot be chosen again from this data.")
    keep_on_disk(model.backbone, model.compute)  # the run has cached most of these features
    evaluator = Evaluator(
        model.method, scenario, settings.evaluation, record.seed, model.compute.device, record.never_held
    )
    with model.compute.step(0), showing_plugin_errors():
        curve = evaluator.curve(model.state)
    with amending(directory) as stored:
        stored["sessions"][-1]["by_batch_size"] = {size: score.model_dump() for size, score in curve.items()}
    return read_record(directory)
