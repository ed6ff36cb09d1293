"""The hooks of an add-on, and the chain that calls them in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ffscil.errors import UserError
from ffscil.method import Method, Phase, Update, Upload
from ffscil.tensors import Tensors

DECLARING = "docs/method-interface.md shows how a method declares its uploads with describe_upload"


@dataclass(frozen=True)
class Turn:
    """All that one site has when it answers a download."""

    download: Tensors
    private: Tensors
    data: Any
    phase: Phase
    client: int
    is_real: bool = False


@dataclass(frozen=True)
class Merge:
    """All that the server has, beside the uploads, when it merges them."""

    download: Tensors
    phase: Phase
    memory: Tensors  # add-ons may change this dictionary. It is checkpointed, and emptied after each task


SiteStep = Callable[[Turn], Update]


class AddOn:
    """A change to the exchange between sites and server. Each hook does nothing until a subclass overrides it."""

    setting: str  # that switches it on

    def __init__(self, method: Method) -> None:
        self.method = method

    def obstacle(self) -> str | None:
        """Say why the add-on cannot cover the method, or return None if it can."""
        return None

    def at_site(self, step: SiteStep, turn: Turn) -> Update:
        """Run `step`, which is the method's client_update within the add-ons that come later in the chain."""
        return step(turn)

    def at_server(self, messages: list[Tensors], merge: Merge) -> list[Tensors]:
        """Change the uploads before the method's aggregate, which is left out if no message remains."""
        return messages

    def notes(self, is_real: bool) -> list[str]:
        """List the notes for the run's record, and so for its tables. Each begins with the setting."""
        return []

    def upload(self, phase: Phase) -> Upload:
        return self.method.describe_upload(phase) or Upload()

    def all_phases(self) -> list[Phase]:
        return [phase for task in self.method.shape.tasks for phase in self.method.phases(task)]

    def why_nothing_is_trained(self) -> str | None:
        uploads = [self.method.describe_upload(phase) for phase in self.all_phases()]
        if any(upload and upload.trained for upload in uploads):
            return None
        if None in uploads:
            return f"it does not say which of its uploaded tensors are trained parameters ({DECLARING})"
        return "its clients train no parameters"


@dataclass(frozen=True)
class AddOns:
    """A chain of add-ons. The first is the last to touch an upload at a site, and the first on the server."""

    chain: Sequence[AddOn] = ()
    idle: Sequence[str] = ()  # notes on settings that are given for an add-on which is off

    def at_site(self, step: SiteStep, turn: Turn) -> Update:
        for add_on in reversed(self.chain):
            step = partial(add_on.at_site, step)
        return step(turn)

    def at_server(self, messages: list[Tensors], merge: Merge) -> list[Tensors]:
        for add_on in self.chain:
            messages = add_on.at_server(messages, merge)
        return messages

    def notes(self, is_real: bool = False) -> list[str]:
        return [*(note for add_on in self.chain for note in add_on.notes(is_real)), *self.idle]


NO_ADD_ONS = AddOns()


def own_declaration(method: Any, phase: Phase) -> Upload | None:
    """Return the method's declaration, or None if a subclass has replaced client_update and only inherited it."""
    if not hasattr(method, "describe_upload"):  # as in the studies
        return None
    for kind in type(method.describe_upload.__self__).__mro__:
        if "describe_upload" in vars(kind):
            return method.describe_upload(phase)
        if "client_update" in vars(kind):
            break
    return None


def require_trained(message: Tensors, upload: Upload, download: Tensors) -> None:
    """Check that the message holds what the method has declared."""
    starts = upload.starts(download)
    if upload.trained and not starts:
        raise wrong_declaration(f"the download has none of the trained tensors {', '.join(upload.trained)}")
    for name, start in starts.items():
        if name not in message or message[name].shape != start.shape:
            raise wrong_declaration(f"the upload lacks the trained tensor '{name}' of shape {tuple(start.shape)}")
    if upload.weight and upload.weight not in message:
        raise wrong_declaration(f"the upload lacks the weight '{upload.weight}'")


def wrong_declaration(cause: str) -> UserError:
    return UserError(f"The method's describe_upload does not fit its messages: {cause}. Correct one of the two.")
