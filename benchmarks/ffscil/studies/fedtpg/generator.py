"""The prompt generator, as the authors' code has it: one prompt for a whole list of names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

START_DEVIATION = 0.02


class PromptGenerator(nn.Module):
    def __init__(self, width: int, length: int, heads: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(START_DEVIATION * torch.randn(length, width))
        self.query_norm, self.name_norm, self.norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, names: Tensor) -> Tensor:
        """P = A + W2 (u * GELU(g)), where A attends from the queries to the names, with no residual."""
        names = self.name_norm(names)
        attended = self.attention(self.query_norm(self.queries), names, names, need_weights=False)[0]
        value, gate = self.widen(self.norm(attended)).chunk(2, -1)
        return attended + self.narrow(value * functional.gelu(gate))


class FixedPrompt(nn.Module):
    """CoOp: the prompt itself is the parameter."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.prompt = nn.Parameter(START_DEVIATION * torch.randn(length, width))

    def forward(self, names: Tensor) -> Tensor:
        return self.prompt
