"""TEEN (Wang et al., NeurIPS 2023) on federated class means: novel means lean towards similar base classes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from ffscil.method import Section, Tensors
from ffscil.settings import Positive

from .fed_ncm import FedNCM
from .shared.prototypes import cosines


class TeenSettings(Section):
    shift: Annotated[float, Field(ge=0, le=1)]
    """The share of a novel class's vector that comes from similar base classes."""
    temperature: Positive
    """The factor on the cosines to the base classes, in the softmax that weights them. A higher one picks fewer."""


def calibrated(novel: Tensor, base: Tensor, settings: TeenSettings) -> Tensor:
    """Compute w_n = (1 - s) N(p_n) + s N(sum_b a_nb N(w_b)), with a_n = softmax(tau cos(p_n, w))."""
    shares = (settings.temperature * cosines(novel, base)).softmax(1)
    pull = functional.normalize(shares @ functional.normalize(base))
    return (1 - settings.shift) * functional.normalize(novel) + settings.shift * pull


class Teen(FedNCM):
    Settings = TeenSettings
    settings: TeenSettings

    def class_vectors(self, state: Tensors) -> Tensor:
        first_novel = self.shape.tasks[0].stop
        base, novel = state["means"][:first_novel], state["means"][first_novel:]
        return torch.cat([base, calibrated(novel, base[state["counts"][:first_novel] > 0], self.settings)])
