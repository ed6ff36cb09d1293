"""The study's settings. benchmarks/experiments/studies/one_round.toml explains each."""

from typing import Annotated, Literal

from pydantic import Field

from ffscil.settings import Count, Positive, Section, Weight

Method = Literal[
    "meta-gradient", "coefficients", "prompt-only", "random-basis", "pca-basis", "fedavg", "reptile", "oracle", "known"
]


class OneRoundSettings(Section):
    method: Method
    shift: Literal["label", "domain", "unequal"]
    shots: Count
    rank: Count
    rounds: Count
    weighting: Literal["uniform", "trace", "determinant"]
    shift_weight: Weight
    bits: Literal[2, 4, 8, 32]
    clip: Weight
    noise: Weight

    clients: Count
    clients_per_round: Count
    queries: Count
    ridge: Positive
    rate: Positive
    prompt_width: Count
    local_steps: Count
    local_rate: Positive
    exchanges: Count
    concentration: Positive
    test_episodes: Count
    per_class: Annotated[int, Field(ge=2)]
    text_encoder: str
    true_rank: Count
    width: Count
    deviation: Positive
