"""A site's stored state of one run. It can go back by one exchange, since the server may not have used an upload."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from ffscil.federation.checkpoint import Checkpoint
from ffscil.io.files import write_atomic
from ffscil.sites.messages import Malformed, Message, decoded
from ffscil.sites.policy import Refusal, refusing

TERMS_FILE = "terms.json"
CHECKPOINT_DIR = "checkpoint"


class Journal:
    """A folder for each of two exchanges holds the site's checkpoint after it, and the answer that it gave."""

    def __init__(self, folder: Path, device: torch.device, is_private: bool = False) -> None:
        self.folder, self.device, self.is_private = folder, device, is_private

    @property
    def has_spent_privacy(self) -> bool:
        return self.is_private and bool(self._answered())

    def require_unchanged(self, terms_hash: str, fingerprint: str) -> None:
        path, present = self.folder / TERMS_FILE, json.dumps([terms_hash, fingerprint]).encode()
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomic(path, present)
        elif path.read_bytes() != present:
            raise Refusal(
                "state",
                "This site's images, or the run's settings, have changed since the run began. Restore them, or have "
                "the server start a new run in another --results folder.",
            )

    def answer(self, exchange: int, last_used: int | None, compute: Callable[[Checkpoint], Message]) -> Message:
        """An exchange that is asked for again gets the same answer, so privacy noise is never drawn twice."""
        done, answered = self.folder / str(exchange), self._answered()
        if exchange in answered:
            return self._stored(done)
        if last_used not in (None, *answered) or any(later > exchange for later in answered):
            raise Refusal(
                "state",
                f"{self.folder} does not hold this site's state at the point where the server is. Start the site with "
                "the --state folder that it had, or have the server start a new run in another --results folder.",
            )
        kept = {last_used}
        if self.is_private:  # the server may have seen an upload that it did not use, so its cost stays in the ledger
            last_used = max(answered, default=None)
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        if last_used is not None:
            self._checkpoint(self.folder / str(last_used)).copy_to(draft / CHECKPOINT_DIR)
        checkpoint = self._checkpoint(draft)
        message = compute(checkpoint)
        checkpoint.commit({}, 0, 0)
        for name, content in message.encoded().items():
            write_atomic(draft / name, content)
        draft.rename(done)
        for stale in set(answered) - kept:
            shutil.rmtree(self.folder / str(stale))
        return message

    def _answered(self) -> list[int]:
        return [int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()]

    def _checkpoint(self, folder: Path) -> Checkpoint:
        with refusing("state"):
            checkpoint = Checkpoint(folder / CHECKPOINT_DIR, self.device)
            checkpoint.verify()
        return checkpoint

    def _stored(self, folder: Path) -> Message:
        try:
            return decoded({path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})
        except Malformed as error:
            raise Refusal("state", f"The answer stored in {folder} is damaged. Delete that folder.") from error

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
