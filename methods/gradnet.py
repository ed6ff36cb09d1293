"""UOPP's prototype rectification: GradNet and its ODE (Eq. 5 and 6; after MetaNODE, Zhang et al., AAAI 2022)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchdiffeq import odeint, odeint_adjoint

END_TIME = 40.0
KEPT_SAMPLES = 40
HEADS, HEAD_WIDTH = 8, 16
EPSILON = 1e-6


def solve(
    flow: Callable[[Tensor, Tensor], Tensor], start: Tensor, steps: int, adjoint_of: Sequence[Tensor] = ()
) -> Tensor:
    """Eq. 6: p(40) for dp/ds = flow(s, p), by RK4. With `adjoint_of`, their gradients come from the adjoint ODE."""
    # fp32 times, since MPS has no fp64. The solver steps from each to the next.
    times = torch.linspace(0, END_TIME, steps + 1, device=start.device)
    if adjoint_of:
        return odeint_adjoint(flow, start, times, method="rk4", adjoint_params=tuple(adjoint_of))[-1]
    return odeint(flow, start, times, method="rk4")[-1]


class Estimator(nn.Module):
    """Weights for each (prototype, sample) pair and feature."""

    def __init__(self, inputs: int, width: int, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(5 * inputs, width)
        self.batch_norm = nn.BatchNorm1d(width, track_running_stats=False)
        self.qkv = nn.Linear(width, 3 * HEADS * HEAD_WIDTH)
        self.mix = nn.Linear(HEADS * HEAD_WIDTH, width)
        self.layer_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, features)

    def first_layer(self, a: Tensor, b: Tensor) -> Tensor:
        """The linear map of [a*b, a*a, b*b, a, b], of which only a*b is computed per pair."""
        ab, aa, bb, only_a, only_b = self.embed.weight.chunk(5, 1)
        per_prototype = (a * a) @ aa.T + a @ only_a.T
        per_sample = (b * b) @ bb.T + b @ only_b.T + self.embed.bias
        return (a[:, None] * b) @ ab.T + per_prototype[:, None] + per_sample

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        pairs = self.batch_norm(functional.elu(self.first_layer(a, b)).flatten(0, 1))
        query, key, value = self.qkv(pairs).view(-1, 3, HEADS, HEAD_WIDTH).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(0, 1).flatten(1)
        pairs = self.layer_norm(pairs + self.mix(attended))
        weights = self.output(pairs).view(len(a), len(b), -1).softmax(0)
        if len(b) > KEPT_SAMPLES:
            weights = torch.zeros_like(weights).scatter(1, (top := weights.topk(KEPT_SAMPLES, 1)).indices, top.values)
        return weights / weights.sum(1, keepdim=True).clamp(min=EPSILON)


def fuse(means: Tensor, variances: Tensor) -> Tensor:
    """The inverse-variance mean over the first axis."""
    precision = 1 / (variances + EPSILON)
    return (precision * means).sum(0) / precision.sum(0)


class GradNet(nn.Module):
    def __init__(self, features: int, ways: int, estimators: int, width: int, gate: float) -> None:
        super().__init__()
        self.ways = ways
        self.scale_hidden = nn.Linear(2 * features, features)
        self.scale_output = nn.Linear(features, 1)
        self.estimators = nn.ModuleList(
            Estimator(features + ways, i * width, features) for i in range(1, estimators + 1)
        )
        # Not in the paper. Untrained and ungated, the flow takes every prototype most of the way to the common mean.
        self.gate = nn.Parameter(torch.tensor(gate))

    def forward(
        self, time: Tensor, prototypes: Tensor, labels: Tensor, samples: Tensor, sample_labels: Tensor
    ) -> Tensor:
        """Eq. 5: dp/ds."""
        of_sample, of_prototype = self.scale_hidden.weight.chunk(2, 1)
        hidden = samples @ of_sample.T + (prototypes @ of_prototype.T + self.scale_hidden.bias)[:, None]
        directions = 2 * self.scale_output(functional.elu(hidden)).sigmoid() * samples - prototypes[:, None]

        a, b = torch.cat([prototypes, labels], 1), torch.cat([samples, sample_labels], 1)
        weights = torch.stack([estimator(a, b) for estimator in self.estimators])
        means = (weights * directions).sum(2)
        variances = (weights * (directions - means[:, :, None]) ** 2).sum(2)
        return self.gate * 0.1 * 0.1 ** (time / END_TIME) * fuse(means, variances)

    def rectify(
        self, prototypes: Tensor, classes: Tensor, support: Tensor, query: Tensor, steps: int, adjoint: bool = False
    ) -> Tensor:
        """`classes` count from the task's first. `support` is (prototype, draw, feature); `query` has no labels."""
        labels = functional.one_hot(classes, self.ways).float()
        samples = torch.cat([support.flatten(0, 1), query])
        unlabelled = labels.new_full((len(query), self.ways), 1 / self.ways)
        sample_labels = torch.cat([labels.repeat_interleave(support.shape[1], 0), unlabelled])
        adjoint_of = [
            t for t in (*self.parameters(), samples) if adjoint and t.requires_grad and torch.is_grad_enabled()
        ]
        return solve(lambda time, p: self(time, p, labels, samples, sample_labels), prototypes, steps, adjoint_of)
