"""The study's settings. benchmarks/experiments/studies/onboarding.toml explains each."""

from typing import Annotated, Literal

from pydantic import Field

from ffscil.settings import Count, Natural, Positive, Section, Weight


class JoiningSettings(Section):
    """Those that the joining site uses. A bundle carries them."""

    configuration: Literal["global", "local", "dual"]
    components: Count
    neighbours: Annotated[int, Field(ge=2)]
    chance_draws: Count
    retained: Natural
    prototype_weight: Weight
    adaptation_rounds: Count
    adaptation_steps: Count
    adaptation_rate: Positive


class OnboardingSettings(JoiningSettings):
    label_column: str
    ignore_columns: list[str]
    images: Natural
    classes: Natural
    arriving: list[str | int] | Annotated[int, Field(ge=0)]
    sites: Count
    pool_familiar: Count
    pool_new: Count
    width: Count
    hidden: Count
    bottleneck: Count
    noise: Weight
    rounds: Count
    steps: Count
    rate: Positive
    expert_rate: Positive
    quantile: Annotated[float, Field(gt=0, lt=1)]
    baseline_rate: Positive
    lwf_weights: Annotated[list[Weight], Field(min_length=1)]
    ewc_weights: Annotated[list[Weight], Field(min_length=1)]
    grid_side: Count
