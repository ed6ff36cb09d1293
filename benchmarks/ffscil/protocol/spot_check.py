"""After each session, a few test images are scored again in another batch, and their answers must not change."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ffscil.devices import Compute
from ffscil.errors import RunFailed
from ffscil.images.dataset import ImageSource
from ffscil.method import Method, image_tensor
from ffscil.protocol.evaluation import Answers, usable_scores
from ffscil.protocol.returns import located
from ffscil.tasks import Task
from ffscil.tensors import Tensors

SAME = 1e-5  # logits this close, for their size, count as equal


@dataclass(frozen=True)
class Rounding:
    """How far apart two right answers may be, since kernels round differently at each batch size."""

    least: float  # this gap is always allowed
    step: float  # the share by which a long sum may be off


FP32 = Rounding(least=1e-4, step=2**-17)
COARSE = Rounding(least=0.1, step=2**-8)  # bf16, fp16 and tf32


class Operations(TorchFunctionMode):
    """A log of what decides how the operations inside it round: their shapes and their precision."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.has_16_bits = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.shapes.append(result.shape)
            self.has_16_bits |= result.dtype in (torch.bfloat16, torch.float16)
        return result


def gaps(scores: Tensor, wanted: Tensor) -> Tensor:
    """Give, for each image, the largest difference of a logit, as a share of the logits' size."""
    # The size is that of the leading logits, since a class may be masked with a huge negative number.
    leading = wanted.topk(min(2, wanted.shape[1])).values.nan_to_num(neginf=0).abs().max()
    relative = (scores - wanted).abs() / (wanted.abs() + leading)
    return torch.where(scores == wanted, 0, relative.nan_to_num(nan=1, posinf=1)).amax(1)


@dataclass(frozen=True)
class Prober:
    """A way to call `predict` that neither fills the feature cache nor draws from the run's random numbers."""

    method: Method
    state: Tensors
    latest: Task
    never_held: Sequence[int]
    compute: Compute

    def scores(
        self, images: Tensor, cached: bool = False, noted: Operations | None = None, state: Tensors | None = None
    ) -> Tensor:
        """Score the images. Features are computed anew unless `cached` is set, or a leak in the backbone would hide."""
        memos = [getattr(self.method.backbone, name, None) for name in ("memo", "query_memo")]
        with ExitStack() as stack, self.compute.step(0), torch.no_grad(), noted or ExitStack():
            for memo in filter(None, memos):
                stack.enter_context(memo.set_aside(readable=cached))
            scores = self.method.predict(state or self.state, images.clone(), self.latest)
        return usable_scores(scores, len(images), self.latest, self.never_held)

    def rounding(self, noted: Operations) -> Rounding:
        return COARSE if noted.has_16_bits or self.compute.tf32 else FP32

    def allowance(self, images: Tensor, rounding: Rounding) -> Tensor:
        """Give, for each image, the gap that rounding can explain.

        A method may magnify rounding, as an inverse covariance does. How much shows when its state is nudged as far.
        """
        with self.compute.step(0):
            nudged = {name: _nudged(tensor, rounding.step) for name, tensor in self.state.items()}
        moved = gaps(self.scores(images, state=nudged), self.scores(images))
        typical = float(moved.quantile(0.75))  # one image's figure may be small by chance
        return (4 * moved.clamp(min=typical)).clamp(min=rounding.least)


def _nudged(tensor: Tensor, step: float) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    is_whole = tensor == tensor.round()  # a count or a mask
    return torch.where(is_whole, tensor, tensor * (1 + step * torch.rand_like(tensor)))


PROBES = 7  # with one more neighbour than that, they fit one pass of the backbone on a CPU
UNORDERED_SUMS = 0.01  # the gap allowed on a GPU, where some kernels add in another order at each call
OTHER_IMAGES = "change with the other images of its batch"
SIZE_OR_PLACE = "change with the size of its batch or its place there"
EARLIER_CALLS = "change from one call to the next on the same batch"
CURES = {
    OTHER_IMAGES: "Take no mean, norm, maximum or vote over the batch, and keep BatchNorm out of training mode. Use "
    "statistics from training, kept in the state. Scoring that needs the batch belongs in predict_released.",
    SIZE_OR_PLACE: "Use neither len(images) nor an image's index, and draw no random numbers for each image, as "
    "dropout does.",
    EARLIER_CALLS: "Keep nothing from the test images, leave the state as it is, and use neither Python's nor NumPy's "
    "random numbers.",
}


@dataclass(frozen=True)
class Sample:
    """Test images with the scores that the session gave them, and two batches that begin with them."""

    scores: Tensor
    batch: Tensor
    other_batch: Tensor

    def gaps(self, scores: Tensor, wanted: Tensor) -> Tensor:
        return gaps(scores[: len(self.scores)], wanted[: len(self.scores)])


def spot_check(prober: Prober, strict: Answers, rows: np.ndarray, images: ImageSource) -> None:
    """Fail the run if a few answers change in another batch. For most methods this is one call of `predict`."""
    sample = _sample(prober, strict, rows, images)
    # Cached features make it nearly free. They would hide a leak in the backbone, so the last session has none.
    scores = prober.scores(sample.batch, cached=prober.latest != prober.method.shape.tasks[-1])
    if sample.gaps(scores, sample.scores).max() > SAME and (cause := _cause(prober, sample)):
        raise RunFailed(
            f"After task {prober.latest.index}, an image's logits from {located(prober.method.predict)} {cause}. That "
            f"breaks the strict protocol, so the run has no result. {CURES[cause]} `ffscil check` tests a method in a "
            "minute."
        )


def _sample(prober: Prober, strict: Answers, rows: np.ndarray, images: ImageSource) -> Sample:
    labels = strict.labels.numpy()
    newest = np.flatnonzero(labels >= prober.latest.start)
    spread = np.linspace(len(labels) - 1, 0, PROBES - 2).astype(int)
    probes = list(dict.fromkeys([*spread, *newest[1:3]]))
    # Copies of one image shift any statistic of the batch, and win any vote in it.
    neighbours = len(probes) + 1
    if len(probes) + neighbours == len(labels):  # the size must differ from the session's too
        neighbours += 1
    first = next((place for place in newest if place not in probes), newest[0])
    second = next((place for place in np.argsort(labels) if place not in (*probes, first)), 0)
    pixels = image_tensor(images.read(rows[np.array([*probes, first, second])]), prober.compute.device)
    batches = [torch.cat([pixels[:-2], image.expand(neighbours, -1, -1, -1)]) for image in pixels[-2:]]
    return Sample(strict.scores[probes], *batches)


def _cause(prober: Prober, sample: Sample) -> str | None:
    """Tell why the scores differ from the session's, or give None if rounding can explain it."""
    usual, other, from_cache = Operations(), Operations(), Operations()
    again = prober.scores(sample.batch, noted=usual)
    repeats = bool(sample.gaps(prober.scores(sample.batch), again).max() <= SAME)
    beside_others = sample.gaps(prober.scores(sample.other_batch, noted=other), again)
    # Operations of the same shapes round alike, so here even a small difference is a leak, in any precision.
    if repeats and usual.shapes == other.shapes and (beside_others > SAME).sum() >= 2:
        return OTHER_IMAGES
    # With cached features, a method on a bf16 backbone may compute in fp32 alone, and can be held to that.
    cached = prober.scores(sample.batch, cached=True, noted=from_cache)
    for given, noted in ((again, usual), (cached, from_cache)):
        rounding, found = prober.rounding(noted), sample.gaps(given, sample.scores)
        # Rounding may tip the choice of a prompt for an image, but not for many.
        enough = len(found) // 2 + 1 if rounding is COARSE else 2
        if (found > rounding.least).sum() < enough:
            continue
        if not repeats:
            if prober.compute.device.type == "cpu" or (found > UNORDERED_SUMS).sum() >= enough:
                return EARLIER_CALLS
        elif (found > prober.allowance(sample.batch, rounding)[: len(found)]).sum() >= enough:
            return OTHER_IMAGES if beside_others.max() > rounding.least else SIZE_OR_PLACE
    return None
