"""A packed model: one folder that holds all that prediction needs. Nothing in it is pickled."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from ffscil.backbones.blueprints import Blueprint, SavedBackbone
from ffscil.deploy.calibration import Calibration
from ffscil.deploy.card import model_card
from ffscil.deploy.description import Description, Part, method_of
from ffscil.deploy.model import Model
from ffscil.deploy.release import released
from ffscil.devices import choose_compute
from ffscil.errors import UserError
from ffscil.io.files import hash_json, require_writable, write_atomic
from ffscil.io.locks import file_lock
from ffscil.tensors import Tensors, detached_on_device, digest

FORMAT_VERSION = 1
MANIFEST, CARD = "model.json", "README.md"
STATE, BACKBONE = "state.safetensors", "backbone.safetensors"
MOST_MANIFEST_BYTES = 200 * 10**6
DRAFT, DRAFT_LOCK = ".ffscil-{}.part", "lock"
REAL_NOISE_NOTE = "on the sites' test images have no noise"  # the only sign of real sites in the first packs


class Manifest(Part):
    """The content of model.json."""

    model: Description
    backbone: Blueprint
    calibration: Calibration | None
    digests: dict[str, str]  # of the tensors in each file


def require_free(out: Path) -> None:
    """Refuse to replace anything, even an earlier model, which may be all that is left of a lesson."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is left as it is. Name a new folder with --out, or remove it.")
    if out.resolve() == Path.cwd():
        raise UserError("--out names the current folder. Name a new folder, such as --out model.")
    require_writable(out.resolve().parent, "--out")


def write_pack(model: Model, out: Path, onnx: bool = False) -> Model:
    """Write what the model may release, and return that. The folder appears whole or not at all."""
    require_free(out)
    if onnx:  # ONNX Runtime computes in fp32, and the folder's two forms must answer alike
        model = model.changed(model.state, model.calibration, precision="fp32")
    model, target = released(model), out.resolve()
    try:
        _remove_abandoned_drafts(target.parent)
        with _draft(target.parent) as draft:
            if onnx:
                from ffscil.deploy.onnx_export import write_onnx

                write_onnx(model, draft)
            _write_files(model, draft)
            write_atomic(draft / CARD, model_card(model, FORMAT_VERSION, sorted(os.listdir(draft))))
            if target.is_dir():
                target.rmdir()  # it fails unless the folder is still empty
            os.rename(draft, target)
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. Free some disk space, or name another folder with --out."
        ) from error
    return model


@contextmanager
def _draft(parent: Path) -> Iterator[Path]:
    """Give an empty folder inside a hidden one, whose lock tells other processes that it is in use."""
    hidden = parent / DRAFT.format(uuid.uuid4().hex[:8])
    try:
        with file_lock(hidden / DRAFT_LOCK):
            (hidden / "model").mkdir()
            yield hidden / "model"
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _remove_abandoned_drafts(parent: Path) -> None:
    """Remove what killed processes have left, which may be a whole backbone each."""

    def give_up() -> None:
        raise UserError("Another process is writing this draft.")

    for hidden in parent.glob(DRAFT.format("[0-9a-f]" * 8)):
        with suppress(UserError):
            with file_lock(hidden / DRAFT_LOCK, give_up):
                pass  # nobody takes up an abandoned draft again, and Windows cannot delete a held lock
            shutil.rmtree(hidden, ignore_errors=True)


def _write_files(model: Model, folder: Path) -> None:
    files = {STATE: model.state, BACKBONE: model.saved_backbone.tensors}
    digests = {name: _write_tensors(folder / name, tensors) for name, tensors in files.items()}
    manifest = Manifest(
        model=model.description, backbone=model.saved_backbone.blueprint, calibration=model.calibration, digests=digests
    )
    content = manifest.model_dump(mode="json")
    stored = {"format_version": FORMAT_VERSION, "checksum": hash_json(content), "content": content}
    write_atomic(folder / MANIFEST, json.dumps(stored, indent=1) + "\n")


def _write_tensors(path: Path, tensors: Tensors) -> str:
    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_atomic(path, save(copies))
    return digest(copies)


def read_pack(folder: Path, device: str) -> Model:
    manifest = _read_manifest(folder)
    description = manifest.model
    entry = method_of(description.method, description.plugin_source)
    if not description.plugin_source and description.method_version > entry.info.version:
        raise UserError(f"The packed model {folder} has a newer version of {description.method}. Upgrade ffscil.")
    compute = choose_compute(device, entry.info.precision(description.precision), description.full_settings["tf32"])
    state = detached_on_device(_read_tensors(folder, STATE, manifest), compute.device)
    backbone = SavedBackbone(manifest.backbone, _read_tensors(folder, BACKBONE, manifest))
    return Model(description, state, backbone, compute, manifest.calibration)


def _read_manifest(folder: Path) -> Manifest:
    try:
        if (folder / MANIFEST).stat().st_size > MOST_MANIFEST_BYTES:
            raise _damaged(folder, f"{MANIFEST} is over the limit of {MOST_MANIFEST_BYTES // 10**6} MB")
        stored = json.loads((folder / MANIFEST).read_bytes())
        version = stored["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"The packed model {folder} has format {version}, from a newer ffscil. Upgrade to read it.")
        if stored["checksum"] != hash_json(stored["content"]):
            raise _damaged(folder, f"{MANIFEST} fails its checksum")
        return Manifest.model_validate_json(json.dumps(_migrated(stored["content"])))
    except ValidationError as error:  # the checksum holds, so this is what its writer meant
        entry = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"The packed model {folder} has an entry that this ffscil cannot use ({entry}). Upgrade, or pack it anew."
        ) from error
    except FileNotFoundError as error:
        raise _damaged(folder, f"{MANIFEST} is missing") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read") from error


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    origin = content["model"]["origin"]
    origin.setdefault("has_secret_noise", any(REAL_NOISE_NOTE in note for note in origin["notes"]))
    return content


def _read_tensors(folder: Path, name: str, manifest: Manifest) -> Tensors:
    if not (folder / name).is_file():
        raise _damaged(folder, f"{name} is missing")
    try:
        stored = load_file(folder / name)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise _damaged(folder, f"{name} cannot be read") from error
    # Copies are aligned in memory like fresh tensors, which some kernels' rounding depends on.
    tensors = {key: tensor.clone() for key, tensor in stored.items()}
    if digest(tensors) != manifest.digests.get(name):
        raise _damaged(folder, f"{name} fails its checksum")
    return tensors


def _damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The packed model {folder} is damaged: {cause}. Copy the whole folder again, or pack it anew.")
