"""Parts for making replay images from a model alone, as TARGET and LANDER do on the server."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.errors import RunFailed
from ffscil.method import Shape, Tensors

from .augment import cnn_view
from .classifier import working_copy
from .prompts import head_logits
from .training import Losses, descend

CODE_SIZE = 256
BETAS = (0.5, 0.999)
HISTORY_DECAY = 0.9


class Generator(nn.Module):
    """A network that turns a code into an image in [0, 1]. It is always in training mode."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.seed_shape = (width, side // 4, side // 4)
        self.project = nn.Linear(CODE_SIZE, width * (side // 4) ** 2)
        self.first_norm = nn.BatchNorm2d(width, track_running_stats=False)
        layers: list[nn.Module] = []
        for channels in (width, width // 2):
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, channels, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(channels, track_running_stats=False), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width // 2, 3, 3, padding=1), nn.Sigmoid())

    def forward(self, codes: Tensor) -> Tensor:
        seeds = self.project(codes).view(-1, *self.seed_shape).contiguous(memory_format=torch.channels_last)
        return self.layers(self.first_norm(seeds))


class Teacher:
    """A frozen model that also scores how well images match its BatchNorm statistics."""

    def __init__(self, cnn: FunctionalCNN, weights: Tensors) -> None:
        self.cnn = cnn
        self.weights = weights
        self._history: Tensors = {}
        self._latest: Tensors = {}

    def features_and_mismatch(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and L_BN. From the second round on, a statistic is mostly its history."""
        with self.cnn.batch_norm_inputs() as inputs:
            features = self.cnn(self.weights, images)
        gaps = []
        for layer, values in inputs:
            mean = values.mean((0, 2, 3), dtype=torch.float32)
            variance = (values - mean[:, None, None].to(values.dtype)).square().mean((0, 2, 3), dtype=torch.float32)
            for name, value in ((f"{layer}.running_mean", mean), (f"{layer}.running_var", variance)):
                self._latest[name] = value.detach()
                if name in self._history:
                    value = value.lerp(self._history[name], HISTORY_DECAY)
                gaps.append((self.weights[name] - value).norm())
        return features, torch.stack(gaps).sum()

    def end_round(self) -> None:
        self._history = {
            name: value.lerp(self._history.get(name, value), HISTORY_DECAY) for name, value in self._latest.items()
        }


def divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute KL(teacher || student) for each row of logits."""
    log_student, log_teacher = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    return functional.kl_div(log_student, log_teacher, reduction="none", log_target=True).sum(1)


def adversarial_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """Compute L_adv, which seeks images on which the two still agree, but least surely."""
    agree = teacher.argmax(1) == student.argmax(1)
    return -torch.where(agree, divergence(teacher, student), 0).mean()


def best_images(optimiser: torch.optim.Optimizer, steps: int, attempt: Callable[[], tuple[Tensor, Losses]]) -> Tensor:
    """Descend on the losses of `attempt`, and return its images at the lowest total, as uint8."""
    best: Tensors = {}

    def step(_: int) -> Losses:
        images, losses = attempt()
        latest = {"total": torch.stack(list(losses.values())).sum().detach(), "images": images.detach()}
        if best:  # chosen on the device, so that no step waits for it
            lower = latest["total"] < best["total"]
            latest = {name: torch.where(lower, latest[name], best[name]) for name in best}
        best.update(latest)
        return losses

    if not math.isfinite(descend(optimiser, range(steps), step)["total"]):
        raise RunFailed("The generator's loss became NaN or infinite. Lower method.generator_rate or method.base_rate.")
    return (best["images"] * 255).round().to(torch.uint8).contiguous()


def cycled(pool: Tensor, batch_size: int) -> Iterator[Tensor]:
    while True:
        yield from (pool[positions] for positions in torch.randperm(len(pool)).split(batch_size))


class Student:
    """The teacher's architecture with fresh weights. It only steers the generator."""

    def __init__(self, teacher: Teacher, shape: Shape) -> None:
        self.teacher = teacher
        self.shape = shape
        self.weights = working_copy({name: _fresh(name, like) for name, like in teacher.weights.items()})

    def logits(self, images: Tensor) -> Tensor:
        fixed = {name: tensor.detach() for name, tensor in self.weights.items()}
        return head_logits(fixed, self.teacher.cnn(fixed, images))

    def learn(
        self,
        optimiser: torch.optim.Optimizer,
        pool: Tensor,
        steps: int,
        batch_size: int,
        temperature: float,
        further: Callable[[Tensor, Tensor], Losses] = lambda own, taught: {},
    ) -> None:
        """Distil the teacher on the pool. `further` adds losses on the student's and the teacher's features."""
        cnn, teacher = self.teacher.cnn, self.teacher.weights

        def losses(images: Tensor) -> Losses:
            view = cnn_view(images, self.shape)
            own, taught = cnn(self.weights, view, train=True, fresh=True), cnn(teacher, view)
            gap = divergence(head_logits(teacher, taught), head_logits(self.weights, own), temperature)
            return {"distillation": temperature**2 * gap.mean()} | further(own, taught)

        descend(optimiser, islice(cycled(pool, batch_size), steps), losses)


def _fresh(name: str, like: Tensor) -> Tensor:
    if like.dim() > 1:
        return nn.init.xavier_normal_(torch.empty_like(like))
    if name in ("head.bias", "projection.bias"):
        return torch.randn_like(like)
    if name.endswith(".weight"):  # BatchNorm's scale
        return 1 + 0.02 * torch.randn_like(like)
    return torch.ones_like(like) if name.endswith(".running_var") else torch.zeros_like(like)
