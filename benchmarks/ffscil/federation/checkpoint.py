"""A run's state on disk. Tensor files never change, and replacing the manifest is the only moment of commit."""

import json
import os
import shutil
import time
import uuid
from pathlib import Path

import torch
from pydantic import BaseModel, NonNegativeInt
from safetensors import SafetensorError
from safetensors.torch import load, save

from ffscil.errors import UserError
from ffscil.io.files import hash_json, write_atomic
from ffscil.io.locks import require_own_leases
from ffscil.protocol.history import History
from ffscil.tensors import Tensors, by_group, byte_count, detached_on_device, digest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MOST_MANIFEST_BYTES = 500 * 10**6
# Writing a large private state in every round would take longer than the round. So it waits in memory, and commits
# wait with it, up to these limits.
LARGE_PRIVATE_BYTES = 64 * 10**6
MOST_WAITING_BYTES = 4 * 10**9
MOST_WAITING_SECONDS = 300


class Manifest(BaseModel):
    """Where a run stands, and which files hold its tensors."""

    task: NonNegativeInt = 0  # with `phase`, the next step to take
    phase: NonNegativeInt = 0
    state: list[str] = []  # digests, which name the files
    server_memory: list[str] = []  # likewise
    private: dict[int, str] = {}
    delivered: dict[int, dict[str, str]] = {}  # the groups that each client already has
    history: History = History()
    made_with: dict[str, str] = {}  # what may not change when the run is resumed; empty before the first step
    signature: str = ""  # of all that its bits depend on, for runs that share it; empty if none may
    predates_fit: bool = True  # whether the run began before the setting data.fit, as a manifest without this did


class Checkpoint:
    """A run's state on disk. Idle clients' private state lives here too, so memory does not grow with their number."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self.manifest = self._read_manifest() if self.exists else Manifest(predates_fit=False)
        self.server_memory = self._joined(self.manifest.server_memory)  # such as a server optimiser's moments
        self._waiting: dict[int, Tensors] = {}
        self._overflowed = False  # a large state went to the disk, where only a commit clears away its predecessor
        self._committed_at = time.monotonic()

    @property
    def can_wait(self) -> bool:
        """A commit can wait while it would cost more than it protects."""
        is_recent = time.monotonic() - self._committed_at < MOST_WAITING_SECONDS
        return bool(self._waiting) and is_recent and not self._overflowed

    @property
    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def state(self) -> Tensors:
        return self._joined(self.manifest.state)

    def _joined(self, files: list[str]) -> Tensors:
        parts = [self._read(name) for name in files]
        return detached_on_device({name: tensor for part in parts for name, tensor in part.items()}, self.device)

    def private(self, client: int) -> Tensors:
        if client in self._waiting:  # copies, as from the disk, since a client may change them in place
            return {name: tensor.clone() for name, tensor in self._waiting[client].items()}
        name = self.manifest.private.get(client)
        return detached_on_device(self._read(name), self.device) if name else {}

    def keep_private(self, client: int, private: Tensors) -> None:
        self._waiting.pop(client, None)
        size = byte_count(private)
        if LARGE_PRIVATE_BYTES < size <= MOST_WAITING_BYTES - sum(map(byte_count, self._waiting.values())):
            self._waiting[client] = private
        else:
            self._overflowed |= size > LARGE_PRIVATE_BYTES
            self.manifest.private[client] = self._write(private)

    def forget_private(self) -> None:
        self._waiting.clear()
        self.manifest.private.clear()

    def continue_with(self, parts: dict[str, str]) -> None:
        """Note what the run is computed with, and refuse to go on if it was begun with something else."""
        for part, now in parts.items():
            if (then := self.manifest.made_with.setdefault(part, now)) != now:
                raise UserError(
                    f"The run in {self.folder.parent} was begun with {part} {then}, and would now go on with {now}. "
                    "Its figures would be a mixture. Resume it with what it had, or delete that folder to start afresh."
                )

    def verify(self) -> None:
        for name in self._files():
            self._read(name)

    def commit(self, state: Tensors, task: int, phase: int) -> None:
        require_own_leases()
        self.manifest.task, self.manifest.phase = task, phase
        while self._waiting:
            client, private = self._waiting.popitem()
            self.manifest.private[client] = self._write(private)
        self.manifest.state = [self._write(group) for group in by_group(state).values()]
        self.manifest.server_memory = [self._write(group) for group in by_group(self.server_memory).values()]
        content = self.manifest.model_dump(mode="json")
        stored = {"format_version": FORMAT_VERSION, "checksum": hash_json(content), "content": content}
        self.folder.mkdir(exist_ok=True)
        write_atomic(self.folder / MANIFEST, json.dumps(stored))
        needed = {MANIFEST, *(self._path(name).name for name in self._files())}
        for path in self.folder.iterdir():
            if path.name not in needed:
                path.unlink()
        self._committed_at, self._overflowed = time.monotonic(), False

    def copy_to(self, folder: Path) -> None:
        """Make a copy that appears whole or not at all. If another process has made one meanwhile, that one stays."""
        draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.part")
        try:
            draft.mkdir(parents=True)
            for path in (*map(self._path, self._files()), self.folder / MANIFEST):
                shutil.copyfile(path, draft / path.name)
            os.rename(draft, folder)
        except OSError:
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _files(self) -> set[str]:
        return {*self.manifest.state, *self.manifest.server_memory, *self.manifest.private.values()}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _write(self, tensors: Tensors) -> str:
        name = digest(tensors)
        if not self._path(name).exists():
            self.folder.mkdir(exist_ok=True)
            # Copies, since safetensors refuses tensors that share memory.
            copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
            write_atomic(self._path(name), save(copies))
        return name

    def _read(self, name: str) -> Tensors:
        try:
            stored = load(self._path(name).read_bytes())
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise self._damaged(f"{self._path(name).name} cannot be read") from error
        if digest(stored) != name:
            raise self._damaged(f"{self._path(name).name} fails its checksum")
        # Copies are aligned in memory like fresh tensors, which some kernels' rounding depends on.
        return {key: tensor.clone() for key, tensor in stored.items()}

    def _read_manifest(self) -> Manifest:
        try:
            if (self.folder / MANIFEST).stat().st_size > MOST_MANIFEST_BYTES:
                raise self._damaged(f"{MANIFEST} is over the limit of {MOST_MANIFEST_BYTES // 10**6} MB")
            stored = json.loads((self.folder / MANIFEST).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"The checkpoint {self.folder} is from a newer ffscil. Upgrade to read it.")
            if stored["checksum"] != hash_json(stored["content"]):
                raise self._damaged(f"{MANIFEST} fails its checksum")
            return Manifest.model_validate(stored["content"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._damaged(f"{MANIFEST} cannot be read") from error

    def _damaged(self, cause: str) -> UserError:
        return UserError(
            f"The checkpoint {self.folder} is damaged: {cause}. Restore it, or delete {self.folder.parent} and repeat "
            "the run's command to train from the start."
        )
