"""The federated side of data-free replay: a teacher and a pool of synthetic images go to clients once per task."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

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
    momentum: Weight
    weight_decay: Weight
    replay_batch_size: Width
    pool_size: Count
    synthesis_rounds: Rounds
    warm_up: Natural
    synthesis_steps: Steps
    synthesis_batch_size: Annotated[int, Field(ge=2, le=limits.WIDTH)]
    generator_width: Annotated[int, Field(ge=2, le=limits.WIDTH)]
    generator_side: Annotated[int, Field(ge=8, le=limits.SIDE)]
    generator_rate: Positive
    batch_norm_weight: Weight
    label_weight: Weight
    adversarial_weight: Weight
    student_steps: Steps
    student_batch_size: Width
    student_rate: Positive
    student_temperature: Positive


def distillation_loss(logits: Tensor, teacher: Tensor) -> Tensor:
    """L_KD, over the teacher's classes alone and with no factor for the temperature."""
    return functional.cross_entropy(logits[:, : teacher.shape[1]] / TEMPERATURE, (teacher / TEMPERATURE).softmax(1))


class DataFreeReplay(GrowingClassifier):
    settings: ReplaySettings

    @abstractmethod
    def synthesise(self, teacher: Teacher, state: Tensors, task: Task) -> Tensor:
        """uint8 images of all classes seen, made without real data."""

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
        pool = self.synthesise(Teacher(self.backbone, model), state, task)
        return state | grouped(TEACHER, model) | {POOL: pool[: self.settings.pool_size]}

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the teacher and the synthetic images, which may resemble the clients' own."""
        return without(super().for_release(state), TEACHER, "pool")
