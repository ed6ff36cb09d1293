"""Reading the model in a finished run's folder."""

import json
from pathlib import Path

from ffscil.backbones.loading import read_backbone
from ffscil.backbones.sources import PRETRAINED, RANDOM
from ffscil.deploy.calibration import (
    CALIBRATION_FILE,
    StoredCalibration,
    is_private,
    read_probe_scores,
    read_stored_calibration,
)
from ffscil.deploy.description import Description, Origin, method_of
from ffscil.deploy.model import Model
from ffscil.devices import choose_compute, processor_name
from ffscil.errors import UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.images.decoding import PROVENANCE_KEY, REDUCED_KEY, PixelRange, parse_range
from ffscil.io.console import say
from ffscil.protocol.metrics import STRICT
from ffscil.runs.identity import CHECKPOINT_DIR
from ffscil.runs.record import Record, read_record
from ffscil.runs.reference import Weights
from ffscil.runs.runner import LOCAL_PATHS_FILE
from ffscil.settings import harness_settings

ROSTER_FILE = "sites.json"  # only the server of real sites writes one


def read_run(run_dir: Path, device: str) -> Model:
    record = read_record(run_dir)
    local = run_dir / LOCAL_PATHS_FILE
    try:
        local_paths = json.loads(local.read_bytes()) if local.exists() else {}
        flat = record.settings | local_paths
    except (ValueError, TypeError) as error:
        raise UserError(f"{local} is damaged. It must map each weights setting to its file, as JSON.") from error
    info = method_of(record.method, record.plugin_source).info
    settings = harness_settings(flat)
    compute = choose_compute(device, info.precision(settings.precision), settings.tf32)

    checkpoint = Checkpoint(run_dir / CHECKPOINT_DIR, compute.device)
    if checkpoint.manifest.task != len(record.shape.tasks):
        raise UserError(f"{run_dir} has a record but no final checkpoint. Repeat the run in another --results folder.")
    stored = _stored_calibration(record, run_dir)
    description = Description(
        method=record.method,
        method_version=record.method_version,
        plugin_source=record.plugin_source,
        settings=record.settings,
        precision=settings.precision,
        shape=record.shape,
        never_held=record.never_held,
        pixel_range=_trained_range(record, run_dir),
        reduced_jpegs=bool(record.provenance.get(REDUCED_KEY)),
        origin=_origin(record, run_dir),
        probe_scores=read_probe_scores(run_dir) or (stored.probe_scores if stored else []),
    )
    backbone = read_backbone(info.backbone, settings.backbone, record.shape.image_side, with_text=info.uses_names)
    model = Model(
        description, checkpoint.state(), backbone, compute, stored.calibration if stored else None, local_paths
    )
    _check_weights(model, record)
    return model


def _check_weights(model: Model, record: Record) -> None:
    """Refuse other weights than the run's, but not another processor's rounding of positions or random weights."""
    backbone, blueprint = model.backbone, model.saved_backbone.blueprint
    if Weights(backbone.weights_hash, getattr(backbone, "checkpoint_hash", "")).are_those_of(record):
        return
    if blueprint.kind == "vit":
        settings = blueprint.settings  # in these, a file's name ends in @ and the hash of its content
        is_from_file = settings.weights not in (PRETRAINED, RANDOM) or "backbone.name" in model.local_paths
        is_same_source = all(
            record.settings[f"backbone.{key}"] == getattr(settings, key) for key in ("name", "weights")
        )
        has_sure_hash = bool(Weights.of(record).checkpoint_hash) and settings.weights != RANDOM
        if is_same_source and not has_sure_hash and record.provenance["processor"] != processor_name():
            if not is_from_file:
                say(
                    f"Warning: this run was made on another processor, and its record cannot confirm here that "
                    f"{record.backbone} still has the same weights. To be sure, pack the run on its own machine."
                )
            return
    raise UserError(f"The weights of {record.backbone} differ from those of this run. Restore them, or train again.")


def _stored_calibration(record: Record, run_dir: Path) -> StoredCalibration | None:
    """Read the calibration, or warn if it is damaged, since plain prediction does not need it."""
    try:
        stored = read_stored_calibration(run_dir)
        if stored and stored.calibration.class_count != record.shape.class_count:
            raise UserError(
                f"{run_dir / CALIBRATION_FILE} is of other classes. Delete it and repeat the run's command."
            )
    except UserError as error:
        say(f"Warning: going on without the calibration. {error}")
        return None
    return stored


def _trained_range(record: Record, run_dir: Path) -> PixelRange | None:
    """Give the run's pixel range, or None where it trained on each type's default range."""
    stored = record.provenance.get(PROVENANCE_KEY)
    try:
        return None if stored is None else parse_range(str(stored))
    except UserError as error:
        raise UserError(f"The record in {run_dir} has a damaged {PROVENANCE_KEY}. Repeat the run.") from error


def _origin(record: Record, run_dir: Path) -> Origin:
    was_served = (run_dir / ROSTER_FILE).is_file()
    has_secret_noise = was_served and is_private(record.settings)
    images = [count for task in record.shape.tasks for count in record.distinct_images(task)]
    return Origin(
        run=record.run,
        dataset=record.dataset,
        profile=record.profile,
        classes=record.shape.class_count,
        accuracy=record.row(STRICT)[-1],
        test_images=sum(record.sessions[-1].total),
        notes=[*record.data_notes, *record.notes],
        images=None if has_secret_noise else images,  # private sites keep their counts to themselves
        has_secret_noise=has_secret_noise,
        was_served=was_served,
    )
