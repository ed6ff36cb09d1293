"""What a run's figures depend on beyond its identity: the networks behind their names, and what a plug-in reads.

Nothing is declared for this. It is noted as the run goes, and compared before anything stored is used again.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ffscil.backbones import hub
from ffscil.backbones.configs import CONFIG
from ffscil.backbones.loading import load_backbone
from ffscil.backbones.sources import RANDOM
from ffscil.backbones.text import NO_ENCODER
from ffscil.backbones.vit import PromptedViT
from ffscil.backbones.weights import weight_files
from ffscil.devices import Compute, processor_name
from ffscil.errors import UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.io.files import hash_json
from ffscil.io.paths import is_local_path
from ffscil.plan import RunPlan
from ffscil.plugins import content_hash, data_files
from ffscil.registry import find_method
from ffscil.runs.identity import CHECKPOINT_DIR
from ffscil.runs.migrations import ROUNDED_LOSS, has_rounded_loss
from ffscil.runs.on_disk import WeightsAbsent, cached_weights_only
from ffscil.runs.record import Record, read_record
from ffscil.runs.reference import Weights
from ffscil.settings import Section
from ffscil.tensors import Tensors

# The name of each kind of input begins with one of these.
CONFIGURATION, ENCODER, FILE, SETTING = "the configuration of ", "the text encoder's ", "the file ", "method."


def noting_reads(settings: Section, read: set[str]) -> Section:
    """Give a copy of the settings that adds the name of each one to `read` when it is read."""
    fields = set(type(settings).model_fields)

    def get(self: Section, name: str) -> Any:
        read.update(fields if name == "__dict__" else fields & {name})  # dumps and copies go through __dict__
        return object.__getattribute__(self, name)

    noting: Any = type(type(settings).__name__, (type(settings),), {"__getattribute__": get, "__module__": __name__})
    copy = noting.model_construct(**dict(settings))
    read.clear()
    return copy


def _configuration(backbone: Any) -> dict[str, str]:
    """Describe what a config.json can change without a change of any tensor."""
    if not isinstance(backbone, PromptedViT):
        return {}
    block = backbone.model.blocks[0]
    layers = [block.attn.num_heads, type(block.mlp.act).__name__, block.norm1.eps, backbone.model.global_pool]
    return {CONFIGURATION + backbone.description: hash_json([layers, backbone.normalisation])}


def _text_encoders(plan: RunPlan) -> dict[str, str]:
    """Hash the files of those of the method's text encoders that are on this machine."""
    hashes = {}
    for name in {plan.method_settings[key] for key in plan.method.text_encoders} - {*NO_ENCODER, ""}:
        config = Path(name).expanduser() / CONFIG if is_local_path(name) else hub.local_file(name, CONFIG)
        if config and config.is_file():
            for path in (config, *weight_files(config.parent)):
                hashes[f"{ENCODER}{path.name} ({Path(name).name})"] = content_hash(path)
    return hashes


class Inputs:
    """The inputs of one run, as hashes under names that a message can show."""

    def __init__(self, plan: RunPlan, backbone: Any, settings_read: set[str] | None = None) -> None:
        """`settings_read` grows as a plug-in reads its settings."""
        self._plan, self._backbone, self._settings_read = plan, backbone, settings_read
        source = find_method(plan.method.name).source
        self._files = data_files(source, plan.method_settings.values()) if source else None

    @property
    def is_watched(self) -> bool:
        return self._settings_read is not None

    def _networks(self) -> dict[str, str]:
        return _configuration(self._backbone) | _text_encoders(self._plan)

    def _settings(self) -> dict[str, str]:
        return {SETTING + key: repr(value) for key, value in self._plan.method_settings.items()}

    def used(self) -> dict[str, str]:
        """Give the inputs that the run has used so far."""
        files = {FILE + name: content for name, content in self._files.hashes.items()} if self._files else {}
        read = {SETTING + key for key in self._settings_read or ()}
        return self._networks() | files | {name: value for name, value in self._settings().items() if name in read}

    def present(self, stored: Mapping[str, str]) -> dict[str, str]:
        """Give the inputs as they are now, with those files among `stored` that are still there."""
        present = self._networks() | {name: value for name, value in self._settings().items() if name in stored}
        for name in (name for name in stored if name.startswith(FILE)):
            if self._files and (content := self._files.present_hash(name.removeprefix(FILE))):
                present[name] = content
        return present

    def agree_with(self, stored: Mapping[str, str]) -> bool:
        """Tell whether this run would have read the same settings and files as the one that stored these."""
        present = self.present(stored)
        return all(present.get(name) == stored[name] for name in stored if name.startswith((FILE, SETTING)))


class NotingCheckpoint(Checkpoint):
    """A checkpoint whose every commit holds the inputs that led to it. It refuses to go on under other ones."""

    def __init__(self, folder: Path, device: torch.device, inputs: Inputs) -> None:
        super().__init__(folder, device)
        self.inputs = inputs
        self.continue_with(inputs.present(self.manifest.made_with))

    def commit(self, state: Tensors, task: int, phase: int) -> None:
        self.continue_with(self.inputs.used())
        super().commit(state, task, phase)


def for_record(inputs: Mapping[str, str], weights_hash: str, plugin_source: str) -> dict[str, str]:
    """Hash the names too, since a record holds no path. Only runs of equal weights and code then share a name."""
    return {
        hash_json([name, weights_hash, plugin_source if name.startswith(FILE) else ""]): content
        for name, content in inputs.items()
        if name.startswith((CONFIGURATION, ENCODER, FILE))
    }


def _has_other_weights(record: Record, backbone: Any) -> bool:
    """Random weights and resampled positions differ between processors, so only what can be compared counts."""
    if isinstance(backbone, PromptedViT):
        is_comparable = record.checkpoint_hash or record.provenance["processor"] == processor_name()
        if not is_comparable or record.settings["backbone.weights"] == RANDOM:
            return False
    return not Weights(backbone.weights_hash, getattr(backbone, "checkpoint_hash", "")).are_those_of(record)


def require_same_inputs(plan: RunPlan, directory: Path, compute: Compute) -> None:
    """Refuse a finished run whose inputs have changed. Those that are not on this machine are not fetched for that."""
    record, backbone, changed = read_record(directory), None, []
    if has_rounded_loss(record):
        raise UserError(
            f"The run in {directory} is outdated, since {ROUNDED_LOSS}. To repeat it in fp32, move that folder away, "
            "or name another --results."
        )
    with suppress(WeightsAbsent), cached_weights_only():
        backbone = load_backbone(plan.method.backbone, plan.settings.backbone, record.shape.image_side, compute)
        if _has_other_weights(record, backbone):
            changed.append(f"the weights of {record.backbone}")
        if record.provenance.get("normalisation", backbone.normalisation) != backbone.normalisation:
            changed.append(f"the normalisation of {record.backbone}")
    inputs = Inputs(plan, backbone)
    names = inputs.used()
    if record.plugin_source:  # only the checkpoint has the paths of the files that were read
        names |= Checkpoint(directory / CHECKPOINT_DIR, compute.device).manifest.made_with
    for name, content in inputs.present(names).items():
        now = for_record({name: content}, record.weights_hash, record.plugin_source)
        changed += [name for key in now if record.inputs.get(key, content) != content]
    if changed:
        raise UserError(
            f"The run in {directory} is finished, but there has been a change in {changed[0]} since, so its figures "
            "are not those of this command. Undo the change, or move that folder away, or name another --results."
        )
