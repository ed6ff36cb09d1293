"""Fed-Avg: plain fine-tuning on each task in turn, merged by FedAvg (McMahan et al., AISTATS 2017).

Nothing protects the earlier tasks, so it is a table's lower bound. With z an image's logits, y its class, and w_k the
model of client k, which has n_k images:

    (1)  L = -log softmax(z[task's classes])[y]
    (2)  w = sum_k n_k w_k / sum_k n_k

Fed-LwF (Eq. 3) and Fed-EWC (Eq. 4 to 6) each add one penalty to Eq. 1.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ffscil.backbones.vit import PromptedViT
from ffscil.method import LocalData, Method, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Parts, Positive
from ffscil.tensors import group_of, grouped

from .shared.adaptation import FACTORS, lora_slots
from .shared.augment import vit_view
from .shared.averaging import fed_avg
from .shared.prompts import HEAD, head_logits, linear_head, task_cross_entropy
from .shared.rows import CENTRED_NOTE, with_centred_rows
from .shared.training import Losses, TrainingSettings, descend, optimised_values, trainable

MODEL = "model"
LORA_NOTE = "it trains a LoRA on every block, where the FCIL papers train the whole network"


class FedAvgSettings(TrainingSettings):
    rank: Parts
    """The rank of the LoRA on each block's query and value."""
    lora_rate_ratio: Positive
    """The LoRA's learning rate, as a multiple of the head's, which base_rate and few_shot_rate give."""
    centre_rows: bool
    """Whether a task's rows of the head are shifted when it ends, so that their logits sum to zero."""


def new_lora(vit: PromptedViT, rank: int) -> Tensors:
    """Draw a LoRA for every block. B starts at zero, so that the network starts as the pretrained one."""
    bound = vit.width**-0.5
    return {
        "down": torch.empty(vit.depth, 2, rank, vit.width).uniform_(-bound, bound),  # A
        "up": torch.zeros(vit.depth, 2, vit.width, rank),  # B
    }


class FedAvg(Method):
    Settings: ClassVar[type[Section]] = FedAvgSettings
    settings: FedAvgSettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        return grouped(MODEL, new_lora(self.backbone, self.settings.rank) | linear_head(0, self.backbone.width))

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        model, rows = group_of(state, MODEL), linear_head(task.ways, self.backbone.width)
        return state | grouped(MODEL, {name: torch.cat([model[name], rows[name]]) for name in HEAD})

    def logits(self, model: Tensors, view: Tensor) -> Tensor:
        return head_logits(model, self.backbone(view, lora_slots(model)))

    def penalties(self, model: Tensors, view: Tensor, logits: Tensor, message: Tensors) -> Losses:
        """Return the losses that a subclass adds to Eq. 1 after the base task."""
        return {}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task, rate = self.settings, phase.task, self.settings.rate(phase)
        model = trainable(group_of(message, MODEL))
        lora: dict[str, Any] = {"params": [model[name] for name in FACTORS], "lr": rate * settings.lora_rate_ratio}
        optimiser = torch.optim.Adam([{"params": [model[name] for name in HEAD]}, lora], rate)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            view = vit_view(images, self.shape, self.backbone.size)
            logits = self.logits(model, view)
            terms = {"cross_entropy": task_cross_entropy(logits, labels, task)}  # Eq. 1
            if not task.is_base:
                terms |= self.penalties(model, view, logits, message)
            return terms

        logged = descend(optimiser, settings.batches(data, task), losses)
        return Update(model | {"samples": torch.tensor(float(len(data)))}, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        return Upload(trained=(*FACTORS, *HEAD), prefix=f"{MODEL}/", weight="samples")

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        return state | grouped(MODEL, fed_avg(messages, (*FACTORS, *HEAD), "samples"))  # Eq. 2

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if not self.settings.centre_rows:
            return state
        model = with_centred_rows(group_of(state, MODEL), task)
        return state | grouped(MODEL, model)

    def embed(self, state: Tensors, images: Tensor) -> Tensor:
        """Compute the features that the head classifies."""
        return self.backbone.features(images, lora_slots(group_of(state, MODEL)))

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return head_logits(group_of(state, MODEL), self.embed(state, images))

    def notes(self, state: Tensors) -> list[str]:
        return [LORA_NOTE, CENTRED_NOTE] if self.settings.centre_rows else [LORA_NOTE]
