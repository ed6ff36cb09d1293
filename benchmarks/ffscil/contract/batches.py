"""The long test that an image's answers ignore its batch. Real runs make a short one: protocol/spot_check.py."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ffscil.contract.rules import Breach, Rule
from ffscil.method import CHUNK
from ffscil.protocol.returns import located
from ffscil.protocol.spot_check import CURES, EARLIER_CALLS, OTHER_IMAGES, SAME, SIZE_OR_PLACE, Operations, Prober, gaps


@dataclass(frozen=True)
class Trial:
    cause: str  # if it changes an answer
    batch: Tensor
    places: Tensor  # in the first batch, of the images that this one begins with
    keeps_size_and_places: bool = False


def _trials(images: Tensor) -> Iterator[Trial]:
    places, half = torch.arange(len(images)), len(images) // 2
    noise = torch.randint(256, images.shape, dtype=images.dtype, generator=torch.Generator().manual_seed(0))
    yield Trial(EARLIER_CALLS, images, places, True)
    for others in (images[-1:].expand_as(images), noise):
        yield Trial(OTHER_IMAGES, torch.cat([images[:half], others[half:]]), places[:half], True)
    large = places.repeat(CHUNK // len(places) + 1)
    for chosen in (places.flip(0), places[:1], places[-1:], places[1:4], large[:CHUNK]):
        yield Trial(SIZE_OR_PLACE, images[chosen], chosen)
    yield Trial(EARLIER_CALLS, images, places, True)


def batch_breaches(prober: Prober, images: Tensor) -> Iterator[Breach]:
    """Find answers that depend on their batch. There is at most one breach for `predict` and one for `route`."""
    for step, cause in (("predict", _scores_leak(prober, images)), ("route", _routes_leak(prober, images))):
        if cause:
            answers = "logits" if step == "predict" else "routes"
            where = located(getattr(prober.method, step))
            what = f"After task {prober.latest.index}, an image's {answers} from {where} {cause}."
            yield Breach(Rule.IGNORES_BATCH, step, what, CURES[cause])


def _scores_leak(prober: Prober, images: Tensor) -> str | None:
    usual = Operations()
    wanted = prober.scores(images, noted=usual)
    for trial in _trials(images):
        given = prober.scores(trial.batch)
        found = gaps(given[: len(trial.places)], wanted[trial.places])
        if found.max() <= SAME:
            continue
        noted = Operations()
        if gaps(prober.scores(trial.batch, noted=noted), given).max() > SAME:
            return EARLIER_CALLS
        rounds_alike = trial.keeps_size_and_places and noted.shapes == usual.shapes
        if rounds_alike or (found > prober.allowance(images, prober.rounding(usual))[trial.places]).any():
            return trial.cause
    return None


def _routes_leak(prober: Prober, images: Tensor) -> str | None:
    def routes(batch: Tensor) -> Tensor | None:
        with prober.compute.step(0), torch.no_grad():
            return prober.method.route(prober.state, batch.clone(), prober.latest)

    if (wanted := routes(images)) is not None:
        for trial in _trials(images):
            given = routes(trial.batch)
            if given is None or not torch.equal(given[: len(trial.places)], wanted[trial.places]):
                return trial.cause
    return None
