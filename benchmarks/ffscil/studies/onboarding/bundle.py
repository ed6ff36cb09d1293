"""A bundle: all that a joining site gets from the federation, in one safetensors file."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ffscil.errors import UserError
from ffscil.io.files import hash_json, write_atomic
from ffscil.tensors import Tensors, digest, group_of, grouped

from .settings import JoiningSettings

FORMAT_VERSION = 1  # the groups classes/, unexpanded/ and groups/ are optional, and any reader may ignore them
BUNDLE_FILE = "bundle.safetensors"


@dataclass(frozen=True)
class Bundle:
    state: Tensors
    columns: list[str]
    classes: list[str]
    settings: JoiningSettings

    @property
    def is_expanded(self) -> bool:
        return "model/new.bias" in self.state

    @property
    def federations_state(self) -> Tensors:
        """With the classifier as it was before any expansion: the experts know only its representation."""
        state = {name: tensor for name, tensor in self.state.items() if not name.startswith("model/new.")}
        return state | grouped("model", group_of(self.state, "unexpanded"))

    def expanded(self, model: Tensors, names: list[str], outlines: Tensors) -> "Bundle":
        before = group_of(self.state, "model")
        replaced = {name: tensor for name, tensor in before.items() if not tensor.equal(model[name])}
        state = self.state | grouped("model", model) | grouped("unexpanded", replaced) | outlines
        return replace(self, state=state, classes=[*self.classes, *names])

    def write(self, path: Path) -> None:
        # The Fisher information serves only the EWC baseline, so it is not disclosed.
        tensors = {
            name: t.cpu().clone().contiguous() for name, t in self.state.items() if not name.startswith("fisher/")
        }
        settings = self.settings.model_dump(include=set(JoiningSettings.model_fields))
        content = {"columns": self.columns, "classes": self.classes, "settings": settings}
        about = content | {"format_version": FORMAT_VERSION, "checksum": hash_json([digest(tensors), content])}
        write_atomic(path, save(tensors, {"ffscil": json.dumps(about)}))


def read_bundle(path: Path) -> Bundle:
    path = path / BUNDLE_FILE if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["ffscil"])
            state = {name: file.get_tensor(name) for name in list(file.keys())}
        if about["format_version"] > FORMAT_VERSION:
            raise UserError(f"The bundle {path} is from a newer ffscil. Upgrade to read it.")
        content = {key: about[key] for key in ("columns", "classes", "settings")}
        if about["checksum"] != hash_json([digest(state), content]):
            raise ValueError("it fails its checksum")
        return Bundle(state, about["columns"], about["classes"], JoiningSettings(**about["settings"]))
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"Cannot read {path} as a bundle ({error}). Give the {BUNDLE_FILE} of a run of `ffscil sweep onboarding`."
        ) from error
