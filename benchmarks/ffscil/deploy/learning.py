"""Teaching a finished model new classes as one more task, and more images of its own classes. No old image is used."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ffscil.backbones.clip_files import DEFAULT_CLIP
from ffscil.deploy.calibration import Calibration
from ffscil.deploy.calibration_fitting import (
    MOST_IMAGES,
    Labelled,
    Scorer,
    calibrated,
    first_of_each_class,
    groups_of,
    joined,
    places_in_class,
)
from ffscil.deploy.description import Lesson
from ffscil.deploy.lessons import checksum, without_repeats
from ffscil.deploy.model import Model
from ffscil.errors import UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.server import Server
from ffscil.federation.site import Site
from ffscil.federation.transport import Reply
from ffscil.images.dataset import ArrayImages
from ffscil.method import LocalData, Method, Phase
from ffscil.randomness import stream
from ffscil.registry import showing_plugin_errors
from ffscil.tasks import Shape, Task
from ffscil.tensors import Tensors

NOT_PRIVATE = "Its privacy guarantee does not cover the images that were taught later."


@dataclass(frozen=True)
class Progress:
    """What a lesson did for one class."""

    name: str
    is_new: bool
    images: int
    answers: Counter[str]  # for its images, each while the model had not learned from it


def require_teachable(model: Model, names: Sequence[str]) -> None:
    method, name, learned = model.method, model.description.method, _learned_classes(model)
    if not method.defines("grow") and not (method.defines("with_images") and learned.issuperset(names)):
        raise UserError(
            f"The method {name} cannot grow: it cannot learn a class that its run did not foresee. Run it again with "
            "the new images among its data, or train a method that can grow, such as fed-calib."
        )
    known = [one for one in names if one in learned]
    if known and not method.defines("with_images"):
        raise UserError(
            f"The model already has the class '{known[0]}', and the method {name} cannot take more images of a class. "
            "Give it new classes only, or train a method that can, such as fed-calib."
        )


def learn(model: Model, pixels: Mapping[str, np.ndarray]) -> tuple[Model, list[Progress]]:
    """Make a model that has also learned `pixels`, which holds each class's images as uint8 at the model's side."""
    pixels = without_repeats(pixels, model.description.lessons)
    require_teachable(model, list(pixels))
    learned = _learned_classes(model)
    shape = _grown_shape(model, [name for name in pixels if name not in learned])
    method = model.method_for(shape)
    scorer = Scorer(method, model.compute, model.never_held)
    new = _local_data(model, shape, {name: own for name, own in pixels.items() if name not in learned})
    more = _local_data(model, shape, {name: own for name, own in pixels.items() if name in learned})

    with showing_plugin_errors():
        state = _after_task(model, method, new) if len(new) else model.state
        counts = np.bincount(new.labels.cpu().numpy(), minlength=shape.class_count)
        some_new, some_more = first_of_each_class(new, MOST_IMAGES), first_of_each_class(more, MOST_IMAGES)
        features = scorer.features(some_new)
        groups = groups_of(features, model.calibration)
        left_out = scorer.left_out_scores(state, some_new, groups, counts, np.ones(len(some_new), bool))
        # Further images of a known class are still new to this state.
        scores = joined([left_out, scorer.scores(state, some_more)])
        if len(more):
            state = scorer.state_from(method.with_images, state, more)
        features = joined([features, scorer.features(some_more)])
    trained_on = 0 if method.defines("without_images") else len(left_out.labels)
    calibration = _extended(model.calibration, features, scores, trained_on)

    origin = model.description.origin
    if origin.has_secret_noise and NOT_PRIVATE not in origin.notes:
        origin = origin.model_copy(update={"notes": [*origin.notes, NOT_PRIVATE]})
    lesson = Lesson(
        images={name: len(own) for name, own in pixels.items()},
        checksums={name: sorted(map(checksum, own)) for name, own in pixels.items()},
    )
    lessons = [*model.description.lessons, lesson]
    taught = model.changed(state, calibration, shape=shape, origin=origin, lessons=lessons, probe_scores=[])

    if not method.defines("without_images"):  # the new classes' scores are then of images that the state has seen
        scores = scores.where(scores.labels < model.shape.class_count)
    return taught, [
        Progress(name, name not in learned, len(own), _answers(scores, shape, name)) for name, own in pixels.items()
    ]


def learn_name(model: Model, name: str) -> Model:
    """Make a model that also knows a class of which it has seen no image, by the text of its name."""
    method = model.description.method
    if not model.method.defines("from_names"):
        raise UserError(
            f"This model of {method} has no text tower, so it cannot learn a class from its name alone. Give it images "
            f"of the class, or train fed-calib-names with backbone.name={DEFAULT_CLIP}, which has one."
        )
    if name in _learned_classes(model):
        raise UserError(f"The model already has the class '{name}'. Give images of it, or another name.")
    shape = _grown_shape(model, [name])
    scorer = Scorer(model.method_for(shape), model.compute, model.never_held)
    with showing_plugin_errors():
        state = scorer.state_from(scorer.method.from_names, model.state, shape.tasks[-1])
    if calibration := model.calibration:
        no_mean = [0.0] * len(calibration.means[0])
        room = {"means": [*calibration.means, no_mean], "counts": [*calibration.counts, 0], "is_extended": True}
        calibration = calibration.model_copy(update=room)
    lessons = [*model.description.lessons, Lesson(images={name: 0})]
    return model.changed(state, calibration, shape=shape, lessons=lessons, probe_scores=[])


def _learned_classes(model: Model) -> set[str]:
    return {name for label, name in enumerate(model.shape.class_names) if label not in model.never_held}


def _grown_shape(model: Model, new_names: list[str]) -> Shape:
    """Add a task with the new classes. A class that no client held is new too, and gives up its name."""
    shape = model.shape
    if not new_names:
        return shape
    names = [f"{name} (never learned)" if name in new_names else name for name in shape.class_names]
    rounds = model.description.settings["federation.rounds"]
    task = Task(len(shape.tasks), len(names), len(names) + len(new_names), rounds, shared_images=False, is_lesson=True)
    return replace(shape, class_names=[*names, *new_names], tasks=[*shape.tasks, task])


def _local_data(model: Model, shape: Shape, pixels: Mapping[str, np.ndarray]) -> LocalData:
    settings, side = model.description.settings, shape.image_side
    images = ArrayImages(np.concatenate([np.empty((0, side, side, 3), np.uint8), *pixels.values()]))
    classes = np.array([shape.class_names.index(name) for name in pixels], np.int64)
    # Shuffled, since a folder's first files are often all of one kind.
    rows = stream(settings["seed"], "lesson").permutation(len(images.pixels))
    labels = np.repeat(classes, [len(own) for own in pixels.values()])[rows]
    # A profile's cap on the images that a client trains on takes the classes in turn.
    sample = np.argsort(places_in_class(labels), kind="stable")[: settings["federation.client_images"] or None]
    return LocalData.from_rows(0, torch.from_numpy(labels).to(model.compute.device), images, rows, sample)


@dataclass(frozen=True)
class OneSite:
    """The transport of a federation whose only client has all the images."""

    site: Site
    data: LocalData

    def carry(self, download: Tensors, phase: Phase) -> list[Reply]:
        return [self.site.reply(download, phase, self.data)]


def _after_task(model: Model, method: Method, data: LocalData) -> Tensors:
    """Take the steps that a run takes in a task, through the same server and site, and give the state after them."""
    task, settings = method.shape.tasks[-1], model.description.settings
    with tempfile.TemporaryDirectory(prefix="ffscil-learn-") as scratch:
        parts = method, Checkpoint(Path(scratch), model.compute.device), model.compute, settings["seed"]
        server, site = Server(*parts), OneSite(Site(*parts, client=0), data)
        with server.step("grow", task.index):
            state = server.result(method.grow, model.state, task)
        with server.step("start", task.index):
            state = server.result(method.start_task, state, task)
        for phase in tqdm(method.phases(task), "Learning", delay=5, leave=False, disable=None):
            state = server.exchange(state, phase, site)
        with server.step("end", task.index):
            return server.result(method.end_task, state, task)


def _extended(earlier: Calibration | None, features: Labelled, scores: Labelled, trained_on: int) -> Calibration | None:
    """Add a lesson to the calibration. A model that has none gets none, since that would need the old images."""
    if earlier is None:
        return None
    calibration = calibrated(features, scores, earlier)
    return calibration and calibration.model_copy(update={"trained_on": earlier.trained_on + trained_on})


def _answers(scores: Labelled, shape: Shape, name: str) -> Counter[str]:
    own = scores.values[scores.labels == shape.class_names.index(name)]
    return Counter(shape.class_names[label] for label in own.argmax(1))
