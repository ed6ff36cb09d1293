"""All that the server and a site say to each other: a header in JSON, and tensors in the safetensors format.

docs/sites.md lists these fields for the operator, so a change here is a change there.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from safetensors.torch import load, save

from ffscil.io import limits
from ffscil.protocol.history import Session
from ffscil.tensors import Tensors

PROTOCOL = 2  # raise it when a message, or a site's choice of images, changes
Count = Annotated[int, Field(ge=0, le=10**15)]
Name = Annotated[str, Field(max_length=1000, pattern=r"^[^\p{Cc}]*$")]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16,64}$")]

# A site names its trouble by one of these keys. The error's own text may show paths or data, so it stays at the site.
REASONS = {
    "settings": "it refuses the run's method or settings",
    "data": "it cannot use its images",
    "weights": "it lacks the server's backbone weights",
    "state": "its stored state does not fit this run",
    "changed": "its images have changed since the run began",
    "budget": "the run would exceed its privacy budget",
    "request": "it could not follow the request",
    "size": "the message is over its size limit",
    "failed": "its step failed, or gave NaN or infinite values",
}


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Plan(Header):
    """A run as the server describes it: names and settings, and never code."""

    protocol: int
    method: Name
    method_version: int
    source_hash: Name  # of a plug-in
    profile: Name
    settings: dict[Name, Any]


class Terms(Header):
    """All that a site needs to take part. Every request repeats it, so a restarted site needs no catching up."""

    plan: Plan
    run: Token
    classes: list[Name] = Field(min_length=2)
    sites: int = Field(ge=1, le=limits.CLIENTS)
    client: Count
    weights_hash: Name
    fingerprint: Name  # of the images with which the site began the run, or empty if the server has none


class Introduce(Header):
    kind: Literal["introduce"] = "introduce"
    plan: Plan


class Prepare(Header):
    kind: Literal["prepare"] = "prepare"
    terms: Terms


class Train(Header):
    """A request for an update. It comes with the download's tensors, less the groups that the site has already."""

    kind: Literal["train"] = "train"
    terms: Terms
    exchange: Count  # its position among all exchanges of the run
    last_used: Count | None  # the latest exchange in which the server used this site's upload
    groups: dict[Name, Token]  # the digest of each of the download's groups


class Score(Header):
    """A request for a test, which comes with the part of the model's state that prediction needs."""

    kind: Literal["score"] = "score"
    terms: Terms
    task: Count
    never_held: list[Count]


class Finish(Header):
    kind: Literal["finish"] = "finish"
    run: Token | None = None  # the run whose stored state the site may now delete


class Introduction(Header):
    kind: Literal["introduction"] = "introduction"
    classes: list[Name]
    fingerprint: Name  # empty under privacy


class Ready(Header):
    kind: Literal["ready"] = "ready"
    train_images: list[Count] | None  # by class; None under privacy
    test_images: list[Count]
    copied_test_images: Count = 0  # those that are copies of training images
    # As in an Introduction, which a site that joins late has not given.
    classes: list[Name] = []
    fingerprint: Name = ""


class Upload(Header):
    """A site's update, which comes with the tensors of the method's message."""

    kind: Literal["upload"] = "upload"
    bytes_down: Count
    losses: dict[Name, Annotated[float, Field(ge=-1e300, le=1e300)]] = Field(max_length=limits.LIST_ITEMS)
    trained_values: Count


class Scored(Header):
    kind: Literal["scored"] = "scored"
    session: Session


class Nothing(Header):
    """The site has no image to train or test on, or the request needs no answer."""

    kind: Literal["nothing"] = "nothing"


class SendAll(Header):
    """The site no longer has a group that the request left out."""

    kind: Literal["send-all"] = "send-all"


class Declined(Header):
    kind: Literal["declined"] = "declined"
    reason: Name  # a key of REASONS


Request = Introduce | Prepare | Train | Score | Finish
Answer = Introduction | Ready | Upload | Scored | Nothing | SendAll | Declined
_headers: TypeAdapter[Request | Answer] = TypeAdapter(Annotated[Request | Answer, Field(discriminator="kind")])


class Malformed(Exception):
    """A message cannot be used. The error says why in our own words, and quotes nothing that was received."""


class TooLarge(Malformed):
    """A message is over --max-message."""


@dataclass(frozen=True)
class Message:
    """One request or answer."""

    header: Request | Answer
    tensors: Tensors = field(default_factory=dict)

    def encoded(self) -> dict[str, bytes]:
        parts = {"header": self.header.model_dump_json().encode()}
        if self.tensors:  # copies, since safetensors refuses tensors that share memory
            parts["tensors"] = save({k: t.detach().to("cpu", copy=True).contiguous() for k, t in self.tensors.items()})
        return parts


def decoded(parts: dict[str, bytes]) -> Message:
    try:
        header = _headers.validate_json(parts["header"])
        tensors = load(parts["tensors"]) if "tensors" in parts else {}
    except Exception as error:  # the two parsers raise many kinds
        raise Malformed("its message is malformed") from error
    # Copies are aligned in memory like fresh tensors, which some kernels' rounding depends on.
    return Message(header, {name: tensors[name].clone() for name in sorted(tensors)})
