"""UOPP's prototype rectification: GradNet and its ODE (Eq. 5 and 6; after MetaNODE, Zhang et al., AAAI 2022)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torchdiffeq import odeint_adjoint
from torchdiffeq._impl.fixed_grid import RK4

from ffscil.backbones.flops import is_counting

from .shared.graphs import replayed

END_TIME = 40.0
KEPT_SAMPLES = 40
HEADS, HEAD_WIDTH = 8, 16
EPSILON = 1e-6

Flow = Callable[[Tensor, Tensor], Tensor]


class _SolverFlow:
    """A flow as torchdiffeq's solver classes call it."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def __call__(self, time: Tensor, value: Tensor, perturb: Any = None) -> Tensor:
        return self._flow(time, value)

    def callback_step(self, *_: Tensor) -> None:
        pass


def solve(flow: Flow, start: Tensor, steps: int, adjoint_of: Sequence[Tensor] = ()) -> Tensor:
    """Solve dp/ds = flow(s, p) up to s = 40 by RK4 (Eq. 6). The gradients of `adjoint_of` come from the adjoint ODE."""
    # fp32 times, since MPS has no fp64. The solver steps from each to the next.
    times = torch.linspace(0, END_TIME, steps + 1, device="cpu")
    if adjoint_of:
        return odeint_adjoint(flow, start, times.to(start.device), method="rk4", adjoint_params=tuple(adjoint_of))[-1]
    # `odeint` runs this same class, but moves the times to the device, where every comparison of them is a wait.
    return RK4(_SolverFlow(flow), start, atol=0).integrate(times)[-1]


def attention(projected: Tensor, dropout: float) -> Tensor:
    """Attend among all pairs, from (estimator, pair, query and key and value) to (estimator, pair, value)."""
    query, key, value = projected.unflatten(2, (3, HEADS, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout).transpose(1, 2).flatten(2)


def sample_weights(scores: Tensor) -> Tensor:
    """Take a softmax over the prototypes of (..., prototype, sample, feature), and keep the top samples' shares."""
    weights = scores.softmax(-3)
    if weights.shape[-2] > KEPT_SAMPLES:
        top = weights.topk(KEPT_SAMPLES, -2)
        weights = torch.zeros_like(weights).scatter(-2, top.indices, top.values)
    return weights / weights.sum(-2, keepdim=True).clamp(min=EPSILON)


def pair_layer(weight: Tensor, bias: Tensor, b: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the linear map of [a*b, a*a, b*b, a, b] as a function of a. Only a*b is computed for each pair."""
    ab, aa, bb, only_a, only_b = weight.chunk(5, 1)
    of_pair, of_prototype = ab.contiguous(), torch.cat([aa, only_a], 1)
    per_sample = (b * b) @ bb.T + b @ only_b.T + bias

    def layer(a: Tensor) -> Tensor:
        per_prototype = functional.linear(torch.cat([a * a, a], 1), of_prototype)
        return functional.linear(a[:, None] * b, of_pair) + per_prototype[:, None] + per_sample

    return layer


class Estimator(nn.Module):
    """The layers that weight each pair of a prototype and a sample, in each feature."""

    dropout = 0.0

    def __init__(self, inputs: int, width: int, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(5 * inputs, width)
        self.batch_norm = nn.BatchNorm1d(width, track_running_stats=False)
        self.add_attention(width)
        self.layer_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, features)

    def add_attention(self, width: int) -> None:
        self.qkv = nn.Linear(width, 3 * HEADS * HEAD_WIDTH)
        self.mix = nn.Linear(HEADS * HEAD_WIDTH, width)

    def project(self, pairs: Tensor) -> Tensor:
        return self.qkv(pairs)

    def scores(self, pairs: Tensor, attended: Tensor) -> Tensor:
        return self.output(self.layer_norm(pairs + functional.dropout(self.mix(attended), self.dropout)))


def scores_of(estimators: Sequence[Estimator], activated: Sequence[Tensor]) -> Tensor:
    """Compute (estimator, pair, feature) scores from each estimator's activated first layer. All attend at once."""
    pairs = [one.batch_norm(part) for one, part in zip(estimators, activated, strict=True)]
    projected = torch.stack([one.project(part) for one, part in zip(estimators, pairs, strict=True)])
    attended = attention(projected, estimators[0].dropout)
    return torch.stack([one.scores(*parts) for one, *parts in zip(estimators, pairs, attended, strict=True)])


def fuse(means: Tensor, variances: Tensor) -> Tensor:
    """Take the inverse-variance mean over the first axis."""
    precision = (variances + EPSILON).reciprocal()
    return (precision * means).sum(0) / precision.sum(0)


class GradNet(nn.Module):
    def __init__(
        self, features: int, ways: int, estimators: int, width: int, gate: float, kind: type[Estimator] = Estimator
    ) -> None:
        super().__init__()
        self.ways = ways
        self.has_dropout = kind.dropout > 0
        self.scale_hidden = nn.Linear(2 * features, features)
        self.scale_output = nn.Linear(features, 1)
        self.widths = [i * width for i in range(1, estimators + 1)]
        self.estimators: Any = nn.ModuleList(kind(features + ways, one, features) for one in self.widths)
        # Not in the paper. Untrained and ungated, the flow takes every prototype most of the way to the common mean.
        self.gate = nn.Parameter(torch.tensor(gate))

    def flow(self, labels: Tensor, samples: Tensor, sample_labels: Tensor) -> Flow:
        """Return dp/ds (Eq. 5). The solver calls it 4 times a step, so all that ignores the prototypes is done here."""
        of_sample, of_prototype = self.scale_hidden.weight.chunk(2, 1)
        sample_hidden = functional.linear(samples, of_sample, self.scale_hidden.bias)
        doubled_samples = 2 * samples
        first_layers = pair_layer(  # those of all estimators, side by side
            torch.cat([estimator.embed.weight for estimator in self.estimators]),
            torch.cat([estimator.embed.bias for estimator in self.estimators]),
            torch.cat([samples, sample_labels], 1),
        )

        def slope(time: Tensor, prototypes: Tensor) -> Tensor:
            hidden = sample_hidden + functional.linear(prototypes, of_prototype)[:, None]
            directions = self.scale_output(functional.elu(hidden)).sigmoid() * doubled_samples - prototypes[:, None]

            activated = functional.elu(first_layers(torch.cat([prototypes, labels], 1))).flatten(0, 1)
            scores = scores_of(self.estimators, activated.split(self.widths, 1))
            weights = sample_weights(scores.view(-1, *directions.shape))

            means = (weights * directions).sum(2)
            variances = (weights * (directions - means[:, :, None]) ** 2).sum(2)
            return 0.1 * 0.1 ** (time / END_TIME) * self.gate * fuse(means, variances)

        return slope

    def forward(
        self, time: Tensor, prototypes: Tensor, labels: Tensor, samples: Tensor, sample_labels: Tensor
    ) -> Tensor:
        return self.flow(labels, samples, sample_labels)(time, prototypes)

    def rectify(
        self, prototypes: Tensor, classes: Tensor, support: Tensor, query: Tensor, steps: int, adjoint: bool = False
    ) -> Tensor:
        """Rectify the prototypes of `classes`, which count from the task's first.

        `support` is (prototype, draw, feature), and `query` has no labels.
        """
        labels = (classes[:, None] == torch.arange(self.ways, device=classes.device)).float()
        samples = torch.cat([support.flatten(0, 1), query])
        unlabelled = labels.new_full((len(query), self.ways), 1 / self.ways)
        sample_labels = torch.cat([labels.repeat_interleave(support.shape[1], 0), unlabelled])
        episode = (labels, samples, sample_labels)
        if adjoint and torch.is_grad_enabled():
            adjoint_of = [tensor for tensor in (*self.parameters(), samples) if tensor.requires_grad]
            return solve(lambda time, p: self(time, p, *episode), prototypes, steps, adjoint_of)
        solution = Solution(self, steps)
        # A CUDA graph may draw no random number, and it hides its operations from a count.
        if prototypes.is_cuda and not (adjoint or self.has_dropout or is_counting()):
            return solution.from_graph(prototypes, *episode)
        return solution(prototypes, *episode)


class Solution(nn.Module):
    """The solution of Eq. 6 under one GradNet, with gradients straight through the solver's steps."""

    def __init__(self, gradnet: GradNet, steps: int) -> None:
        super().__init__()
        self.gradnet = gradnet
        self.steps = steps

    def forward(self, prototypes: Tensor, labels: Tensor, samples: Tensor, sample_labels: Tensor) -> Tensor:
        return solve(self.gradnet.flow(labels, samples, sample_labels), prototypes, self.steps)

    def from_graph(self, *inputs: Tensor) -> Tensor:
        """Solve by a CUDA graph. The weights go in as arguments, so that one graph serves every client's GradNet."""
        weights = dict(self.named_parameters())

        def with_weights(*tensors: Tensor) -> Tensor:
            given = dict(zip(weights, tensors[len(inputs) :], strict=True))
            return functional_call(self, given, tensors[: len(inputs)])

        return replayed(("gradnet", self.steps), with_weights, *inputs, *weights.values())
