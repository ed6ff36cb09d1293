"""The study's settings. benchmarks/experiments/studies/onboarding.toml explains each."""

from typing import Annotated, Literal

from pydantic import Field

from ffscil.io import limits
from ffscil.settings import Clients, Count, Natural, Parts, Positive, Rounds, Section, Steps, Weight, Width


class JoiningSettings(Section):
    """Those that the joining site uses. A bundle carries them."""

    configuration: Literal["global", "local", "dual"]
    components: Parts
    neighbours: Annotated[int, Field(ge=2, le=limits.COUNT)]
    chance_draws: Parts
    retained: Natural
    prototype_weight: Weight
    adaptation_rounds: Rounds
    adaptation_steps: Steps
    adaptation_rate: Positive


class OnboardingSettings(JoiningSettings):
    label_column: str
    ignore_columns: Annotated[list[str], Field(max_length=limits.CSV_COLUMNS)]
    images: Natural
    classes: Natural
    arriving: Annotated[list[str | int], Field(max_length=limits.LIST_ITEMS)] | Natural
    sites: Clients
    pool_familiar: Count
    pool_new: Count
    width: Width
    hidden: Width
    bottleneck: Width
    noise: Weight
    rounds: Rounds
    steps: Steps
    rate: Positive
    expert_rate: Positive
    quantile: Annotated[float, Field(gt=0, lt=1)]
    baseline_rate: Positive
    lwf_weights: Annotated[list[Weight], Field(min_length=1, max_length=limits.LIST_ITEMS)]
    ewc_weights: Annotated[list[Weight], Field(min_length=1, max_length=limits.LIST_ITEMS)]
    grid_side: Annotated[int, Field(ge=1, le=limits.GRID_SIDE)]
