"""The federated side of data-free replay: a teacher and a pool of synthetic images go to clients once per task."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from ffscil.devices import repeatable_gradients
from ffscil.io import limits
from ffscil.method import Phase, Task, Tensors
from ffscil.settings import Count, Natural, Positive, Rounds, Steps, Weight, Width
from ffscil.tensors import group_of, grouped

from .averaging import fed_avg
from .classifier import MODEL, GrowingClassifier
from .growth import without
from .head_start import MEANS, HeadStartSettings
from .synthesis import Generator, Teacher

TEACHER, POOL = "teacher", "pool/images"
TEMPERATURE = 2


class ReplaySettings(HeadStartSettings):
    """The settings of the clients' replay, and of the server's generator and student."""

    momentum: Weight
    """The momentum of the clients' SGD."""
    weight_decay: Weight
    """The weight decay of the clients' SGD."""
    replay_batch_size: Width
    """The number of synthetic images that join each training step of a later task."""
    pool_size: Count
    """The most synthetic images that the server keeps and sends to the clients."""
    synthesis_rounds: Rounds
    """The rounds of synthesis after each task. A round fits the generator to one batch of images."""
    warm_up: Natural
    """The round of synthesis from which the student takes part. LANDER keeps no image of an earlier round."""
    synthesis_steps: Steps
    """The generator's steps in each round of synthesis."""
    synthesis_batch_size: Annotated[int, Field(ge=2, le=limits.WIDTH)]
    """The number of images that a round of synthesis makes. LANDER makes at least one for each class seen."""
    generator_width: Annotated[int, Field(ge=2, le=limits.WIDTH)]
    """The number of channels in the generator's first layers."""
    generator_side: Annotated[int, Field(ge=8, le=limits.SIDE)]
    """The largest side of a synthetic image, in pixels. It is never larger than the real images' side."""
    generator_rate: Positive
    """The generator's learning rate within a round of synthesis."""
    batch_norm_weight: Weight
    """The weight of the generator's loss for missing the teacher's BatchNorm statistics."""
    label_weight: Weight
    """The weight of the generator's loss for images that the teacher does not take for their intended class."""
    adversarial_weight: Weight
    """The weight of the generator's reward for images on which the student's answer is far from the teacher's."""
    student_steps: Steps
    """The student's steps of distillation after a round of synthesis."""
    student_batch_size: Width
    """The number of synthetic images in each of the student's steps."""
    student_rate: Positive
    """The student's learning rate."""
    student_temperature: Positive
    """The temperature at which the student distils the teacher."""


def distillation_loss(logits: Tensor, teacher: Tensor) -> Tensor:
    """Compute L_KD, over the teacher's classes alone and with no factor for the temperature."""
    return functional.cross_entropy(logits[:, : teacher.shape[1]] / TEMPERATURE, (teacher / TEMPERATURE).softmax(1))


class DataFreeReplay(GrowingClassifier):
    """A base class whose server makes synthetic images after each task, which clients replay in the next."""

    settings: ReplaySettings

    @abstractmethod
    def synthesise(self, teacher: Teacher, state: Tensors, task: Task) -> Tensor:
        """Make uint8 images of all classes seen, without real data."""

    def generator(self) -> Generator:
        return Generator(min(self.settings.generator_side, self.shape.image_side), self.settings.generator_width)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.ask_for_means(state)
        return {name: tensor for name, tensor in state.items() if name.partition("/")[0] in (MODEL, TEACHER, "pool")}

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.start_rows(state, messages, phase.task)
        return state | grouped(MODEL, fed_avg(messages, group_of(state, MODEL)))

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if task == self.shape.tasks[-1]:
            return state
        model = group_of(state, MODEL)
        with repeatable_gradients(model["head.weight"].device):
            pool = self.synthesise(Teacher(self.backbone, model), state, task)
        return state | grouped(TEACHER, model) | {POOL: pool[: self.settings.pool_size]}

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the teacher and the synthetic images, which may resemble the clients' own."""
        return without(super().for_release(state), TEACHER, "pool")
