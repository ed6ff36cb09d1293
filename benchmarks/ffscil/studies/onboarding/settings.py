"""The study's settings. benchmarks/experiments/studies/onboarding.toml has their defaults."""

from typing import Annotated, Literal

from pydantic import Field

from ffscil.io import limits
from ffscil.settings import Clients, Count, Natural, Parts, Positive, Rounds, Section, Steps, Weight, Width


class JoiningSettings(Section):
    """The settings that the joining site uses. A bundle carries them."""

    configuration: Literal["global", "local", "dual"]
    """What holds the old classes in `ffscil onboard`: prototypes, retained records, or both. A sweep runs all."""
    components: Parts
    """The number of principal components in which the flagged records are grouped."""
    neighbours: Annotated[int, Field(ge=2, le=limits.COUNT)]
    """DBSCAN's `min_samples`, which is also the fewest flagged records that can form a group."""
    chance_draws: Parts
    """The number of Gaussian clouds whose groups must all stand apart less, or the records form one group."""
    retained: Natural
    """The number of the joining site's records that are kept for each old class."""
    prototype_weight: Weight
    """The weight of the prototypes' cross-entropy in the expansion."""
    adaptation_rounds: Rounds
    """The number of rounds of the expansion."""
    adaptation_steps: Steps
    """The number of full-batch steps in each round of the expansion."""
    adaptation_rate: Positive
    """The learning rate of Adam in the expansion."""


class OnboardingSettings(JoiningSettings):
    label_column: str
    """The column of the labels. If empty, it is found by its name, or as the only column of text."""
    ignore_columns: Annotated[list[str], Field(max_length=limits.CSV_COLUMNS)]
    """The columns that are no features, such as ids and times."""
    images: Natural
    """The number of images of each class, for an image data set. With 0, all are used."""
    classes: Natural
    """The number of classes that are used, from the first. With 0, all are."""
    arriving: Annotated[list[str | int], Field(max_length=limits.LIST_ITEMS)] | Natural
    """The arriving classes: a list of names, or how many of the last. With 0, a bundle learns from all records."""
    sites: Clients
    """The number of sites in the base federation."""
    pool_familiar: Count
    """The number of the joining site's records of each old class."""
    pool_new: Count
    """The number of the joining site's records of each arriving class."""
    width: Width
    """The width of the first hidden layer, which is the representation."""
    hidden: Width
    """The width of the second hidden layer."""
    bottleneck: Width
    """The width of an expert's bottleneck."""
    noise: Weight
    """The standard deviation of the noise on an expert's input, relative to the size of that input."""
    rounds: Rounds
    """The number of rounds for the classifier, and then for the experts."""
    steps: Steps
    """The number of a site's full-batch steps in each round."""
    rate: Positive
    """The classifier's learning rate, for SGD with momentum."""
    expert_rate: Positive
    """The experts' learning rate, for Adam."""
    quantile: Annotated[float, Field(gt=0, lt=1)]
    """The quantile of known records' novelty above which a record is flagged."""
    baseline_rate: Positive
    """The learning rate of fine-tuning, LwF and EWC."""
    lwf_weights: Annotated[list[Weight], Field(min_length=1, max_length=limits.LIST_ITEMS)]
    """The weights of LwF's distillation loss, among which validation records choose."""
    ewc_weights: Annotated[list[Weight], Field(min_length=1, max_length=limits.LIST_ITEMS)]
    """The weights of EWC's penalty, among which validation records choose."""
    grid_side: Annotated[int, Field(ge=1, le=limits.GRID_SIDE)]
    """The largest number of labelled and of retained records per class in LOCAL's grid."""
