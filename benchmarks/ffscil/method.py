"""The contract between the harness and a method. docs/method-interface.md describes it, with an example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ffscil.devices import to_device
from ffscil.errors import UserError
from ffscil.images.dataset import ImageSource
from ffscil.registry import MethodInfo
from ffscil.settings import Section
from ffscil.tasks import Shape, Task
from ffscil.tensors import Tensors

RUNNING_STATISTICS = ("running_mean", "running_var")  # BatchNorm's, which no gradient trains


@dataclass(frozen=True)
class Upload:
    """The parts of a client's message in one phase. `Upload()` says that the message is empty."""

    # Parameters that the client trains from their values in the download. A name may hold a *, as in "head.*".
    trained: Sequence[str] = ()
    prefix: str = ""  # that their names have in the download, such as "model/"
    weight: str | None = None  # the scalar by which the server weights them
    # From the download and some images to the images' features. It says that the message holds "classes", their
    # "counts", and the "means" or the "sums" of these features, and that the server wants each image only once.
    features: Callable[[Tensors, Tensor], Tensor] | None = None
    gram: bool = False  # the message also holds "gram", the upper triangle of the sum of the features' outer products
    offer: bool = False  # the message serves only to choose one reporter for each class
    others: Sequence[str] = ()  # every other tensor

    def starts(self, download: Tensors) -> Tensors:
        """Each trained tensor as the client received it, under its name in the upload."""
        patterns = [self.trained] if isinstance(self.trained, str) else self.trained
        return {
            name.removeprefix(self.prefix): tensor
            for name, tensor in download.items()
            if tensor.is_floating_point() and any(fnmatchcase(name, self.prefix + pattern) for pattern in patterns)
        }

    def parameters(self, download: Tensors) -> Tensors:
        """The same without running statistics."""
        return {name: start for name, start in self.starts(download).items() if not name.endswith(RUNNING_STATISTICS)}


__all__ = ["LocalData", "Method", "MethodInfo", "Phase", "Section", "Shape", "Task", "Tensors", "Update", "Upload"]

TRAIN = "train"
CHUNK = 128


@dataclass(frozen=True)
class Phase:
    """One exchange: a broadcast, an update on each client of the audience, and an aggregation.

    drawn: the clients of `round`. all: every client, holding what it would hold in `round`.
    participants: every client drawn up to `round`, holding all that it has held in this task.
    """

    task: Task
    round: int
    name: str = TRAIN
    audience: Literal["drawn", "all", "participants"] = "drawn"

    @property
    def is_last_round(self) -> bool:
        return self.round == self.task.rounds - 1


def image_tensor(pixels: np.ndarray, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(pixels), device).permute(0, 3, 1, 2).contiguous()


@dataclass(frozen=True)
class LocalData:
    """One client's images of the current task, as uint8 (image, channel, height, width)."""

    client: int
    labels: Tensor
    _source: ImageSource
    _rows: np.ndarray
    _sample: np.ndarray
    _repeated_rows: Collection[int] = ()

    @classmethod
    def from_rows(
        cls, client: int, labels: Tensor, source: ImageSource, rows: np.ndarray, sample: np.ndarray | None = None
    ) -> LocalData:
        """These rows of `source`, with a label each. `sample` gives the positions to train on (default: all)."""
        if len(labels) != len(rows):
            raise ValueError(f"There are {len(labels)} labels for {len(rows)} images.")
        return cls(client, labels, source, rows, np.arange(len(rows)) if sample is None else sample)

    def __len__(self) -> int:
        return len(self._rows)

    def subset(self, positions: Tensor | np.ndarray) -> LocalData:
        """The images at these positions, or under this mask."""
        chosen = np.arange(len(self))[positions.cpu().numpy() if isinstance(positions, Tensor) else positions]
        labels = self.labels[to_device(torch.from_numpy(chosen), self.labels.device)]
        return replace(self, labels=labels, _rows=self._rows[chosen], _sample=np.arange(len(chosen)))

    def sample(self) -> LocalData:
        """The images to train on in this round: all, or the profile's cap, spread evenly over the classes."""
        return self.subset(self._sample)

    def distinct(self) -> LocalData:
        """The images to put into a statistic. It leaves out those that another client held first in this task.

        Clients' own shots overlap where a class has too few images, and a count must not take one image for two. Where
        `task.shared_images` says that all holders have the same images, it leaves out none.
        """
        if not len(self._repeated_rows):
            return self
        return self.subset(~np.isin(self._rows, list(self._repeated_rows)))

    def images(self) -> Tensor:
        return image_tensor(self._source.read(self._rows), self.labels.device)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One shuffled pass of images and labels."""
        yield from self.read(torch.randperm(len(self), device="cpu").split(size))

    def read(self, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The images and labels at each batch of positions. The next is on its way to the device while one is used."""
        ahead = None
        for positions in batches:
            batch = self.subset(positions)
            current, ahead = ahead, (batch.images(), batch.labels)
            if current is not None:
                yield current
        if ahead is not None:
            yield ahead

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of all images, in the order of `labels`, a few at a time and without gradients."""
        with torch.no_grad():
            chunks = torch.arange(len(self), device="cpu").split(CHUNK)
            return torch.cat([function(self.subset(chunk).images()) for chunk in chunks])


@dataclass(frozen=True)
class Update:
    """What a client's step gives. Only `message` crosses the network."""

    message: Tensors
    private: Tensors | None = None  # None: unchanged
    losses: dict[str, float] = field(default_factory=dict)
    trained_values: int = 0


class Method(ABC):
    """A method's mathematics, as steps from named tensors to named tensors.

    Steps keep nothing on `self` and never change a tensor of the state or of a download in place. They may use torch's
    global random numbers, which the harness seeds for each step, and new tensors are made on the run's device.
    Classes are numbered in order of arrival.
    """

    info: ClassVar[MethodInfo]  # for plug-ins; a built-in method has its TOML file
    Settings: ClassVar[type[Section]] = Section

    def __init__(self, settings: Any, shape: Shape, backbone: Any) -> None:
        self.settings = settings
        self.shape = shape
        self.backbone = backbone

    def check(self) -> None:  # noqa: B027
        """Raise UserError if the settings do not fit the backbone or the scenario. It runs before any training."""

    @abstractmethod
    def initial_state(self) -> Tensors: ...

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        return state

    def phases(self, task: Task) -> list[Phase]:
        return [Phase(task, index) for index in range(task.rounds)]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return state

    @abstractmethod
    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update: ...

    def describe_upload(self, phase: Phase) -> Upload | None:
        """What the tensors of a client's message are in this phase. None leaves it unsaid."""
        return None

    @abstractmethod
    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        """Merge the uploads, which come in client order. It is not called when there are none."""

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        return state

    @abstractmethod
    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        """Logits over the `latest.stop` classes seen. An image's logits must not depend on the other images."""

    def predict_released(
        self, state: Tensors, images: Tensor, latest: Task, batch_size: int, true_task: Task
    ) -> Tensor | None:
        """Logits under the `released` protocol, where each `batch_size` consecutive images are one test batch.

        None means that `released` equals `strict`.
        """
        return None

    def route(self, state: Tensors, images: Tensor, latest: Task, batch_size: int = 1) -> Tensor | None:
        """The task whose prompt each image is sent to, for methods that route."""
        return None

    def notes(self, state: Tensors) -> list[str]:
        """Substitutions and other facts that every table of this run must state."""
        return []

    # The optional steps below change a finished state. No run's figure depends on them.

    @classmethod
    def defines(cls, step: Literal["grow", "with_images", "without_images"]) -> bool:
        return getattr(cls, step) is not getattr(Method, step)

    def grow(self, state: Tensors, task: Task) -> Tensors:
        """Make room for `task`, which the run did not foresee and which is now the last in `self.shape`.

        `ffscil learn` then takes the method through that task's usual steps, with one client that has all its images.
        """
        raise UserError(f"{type(self).__name__} cannot grow: it has no `grow` step.")

    def with_images(self, state: Tensors, data: LocalData) -> Tensors:
        """The state once it has also learned from these further images of its classes."""
        raise UserError(f"{type(self).__name__} cannot take more images of a class: it has no `with_images` step.")

    def without_images(self, state: Tensors, data: LocalData, counts: Tensor) -> Tensors:
        """The state as if it had never seen these training images, as far as that is possible without training.

        Calibration scores the images with it, so that they count as new ones. `counts` gives the number of images that
        each class was learned from, and every class keeps at least one of them.
        """
        return state
