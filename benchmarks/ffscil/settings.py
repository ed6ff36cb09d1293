"""The typed settings of a run.

A run's identity leaves out settings that equal the default given here. So a new setting keeps stored runs valid, and
a default here must never change: profiles and presets carry the values that may.
"""

import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ffscil.errors import UserError, suggestion
from ffscil.io import limits


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError) as error:
        raise ValueError(f"data.encoding is {name!r}, which is no encoding. Name one such as cp1251") from error
    return name


def _count_or_all(shots: Any) -> Any:
    if isinstance(shots, str) and shots.lower() == "all":
        return "all"
    if type(shots) is not int or shots < 1:
        raise ValueError(f"shots is {reprlib.repr(shots)}, but it should be a whole number of at least 1, or all")
    if shots > limits.COUNT:
        raise ValueError(f"shots is {reprlib.repr(shots)}, and the limit is {limits.COUNT:,}")
    return shots


Count = Annotated[int, Field(ge=1, le=limits.COUNT)]
Natural = Annotated[int, Field(ge=0, le=limits.COUNT)]
Rounds = Annotated[int, Field(ge=1, le=limits.ROUNDS)]
Steps = Annotated[int, Field(ge=1, le=limits.STEPS)]
StepsOrNone = Annotated[int, Field(ge=0, le=limits.STEPS)]
Clients = Annotated[int, Field(ge=1, le=limits.CLIENTS)]
Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
Parts = Annotated[int, Field(ge=1, le=limits.PARTS)]
Seed = Annotated[int, Field(ge=0, le=limits.SEED)]
Positive = Annotated[float, Field(gt=0, le=limits.REAL)]
Weight = Annotated[float, Field(ge=0, le=limits.REAL)]
Share = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Shots = Annotated[Count | Literal["all"], BeforeValidator(_count_or_all)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]

FULL_BITS = 32
LEAST_EPSILON, MOST_EPSILON = 0.01, 10**12
MOST_CLIP = 10**6


class Section(BaseModel):
    """Frozen, strictly typed settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class SplitSettings(Section):
    base_classes: int | str  # or "auto"
    ways: int | str
    tasks: Natural = 0  # if set, the classes form this many equal tasks, in place of base_classes and ways
    few_shot_tasks: Natural = 0  # 0: as many as the classes allow
    base_images: Natural = 0  # per class, and under shots=all in every task; 0: all
    test_images: Natural = 0  # per class; 0: all
    shuffle_classes: bool = False

    @model_validator(mode="after")
    def _counts_or_auto(self) -> Self:
        for key, value in (("base_classes", self.base_classes), ("ways", self.ways)):
            if value != "auto" and not (isinstance(value, int) and value >= 1):
                raise ValueError(f"split.{key} is {value!r}, but it should be at least 1, or auto")
            if isinstance(value, int) and value > limits.COUNT:
                raise ValueError(f"split.{key} is {value:,}, and the limit is {limits.COUNT:,}")
        if self.tasks == 1:
            raise ValueError("split.tasks is 1, but incremental learning needs at least 2. Raise it")
        return self


class DataSettings(Section):
    allow_partial: bool = False
    skip_unreadable: bool = False
    index_lists: str = ""  # the folder of the community's session_N.txt files
    image_side: Annotated[int, Field(ge=32, le=limits.SIDE)] = 128  # at which images of mixed sizes are kept
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2  # of each class, where the data has no split
    pixel_range: str = "auto"  # LOW,HIGH: the values of deep and float images that become black and white
    encoding: Encoding = ""  # of text files that are not UTF-8, UTF-16 or Windows-1252
    order: Literal["canonical", "own"] = "canonical"  # own: a copy of CIFAR-100 keeps its order and its fingerprint


class FederationSettings(Section):
    clients: Clients = 20
    clients_per_round: Clients = 6
    rounds: Rounds = 10
    base_rounds: Rounds = 10
    class_share: Share = 0.6
    client_images: Natural = 0  # the most that a client trains on in a round; 0: all
    class_share_max: Annotated[float, Field(ge=0, le=1)] = (
        0.0  # if set, each client draws a share from class_share to this
    )
    classes: Literal["redrawn", "fixed"] = "redrawn"
    few_shot_images: Literal["shared", "own", "even", "dirichlet", "quantity"] = "shared"
    base_images: Literal["shared", "even", "dirichlet", "quantity"] = "shared"
    alpha: Positive = 0.5  # of the Dirichlet distribution; FCIL papers call it beta
    client_classes: Count = 2  # under quantity skew, how many classes of a task each client holds
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the chance that a drawn client misses its round

    @model_validator(mode="after")
    def _enough_clients(self) -> Self:
        if self.clients_per_round > self.clients:
            raise ValueError(
                f"federation.clients_per_round ({self.clients_per_round}) is more than federation.clients "
                f"({self.clients}). Lower the first or raise the second"
            )
        if 0 < self.class_share_max < self.class_share:
            raise ValueError("federation.class_share_max is below federation.class_share. Raise it, or set it to 0")
        return self


class BackboneSettings(Section):
    name: str = "google/vit-base-patch16-224"
    weights: str = "pretrained"  # or "random", or a file
    size: Annotated[int, Field(ge=1, le=limits.SIDE)] = 224
    normalise: Literal["checkpoint", "none"] = "checkpoint"  # none: pixels stay in [0, 1]
    test_crop: Share = 1.0  # the share of the side that an image keeps at its centre, unless it is a training crop
    cnn: str = "timm/resnet18.a1_in1k"
    cnn_weights: str = "random"
    cnn_size: Annotated[int, Field(ge=0, le=limits.SIDE)] = 0  # 0: the data set's own image size
    cnn_stem: Literal["standard", "small"] = "standard"
    cnn_statistics: Literal["trained", "frozen"] = "trained"  # of BatchNorm
    cnn_rate_ratio: Positive = 1.0  # the CNN's learning rate over that of the layers on top of it
    cnn_last_norm: Literal["zero", "one"] = "zero"  # from scratch: the start of each block's last BatchNorm scale
    cnn_normalise: Literal["checkpoint", "cifar"] = "checkpoint"  # from scratch: whose pixel statistics


class EvaluationSettings(Section):
    batch_size: Count = 128
    released: bool = True
    shuffle: bool = True  # false: `released` takes a task's images in the data's own order
    curve_batch_sizes: list[Count] = Field(default=[1, 2, 8, 32, 128], max_length=limits.LIST_ITEMS)


class TuningSettings(Section):
    """The stream that tuning cuts from the base classes. Only `ffscil tune` switches it on."""

    enabled: bool = False
    base_classes: Count = 40
    ways: Count = 5
    few_shot_tasks: Count = 4


class ClientSettings(Section):
    proximal: Weight = 0.0  # FedProx's mu


class ServerSettings(Section):
    optimiser: Literal["none", "momentum", "adam"] = "none"
    rate: Weight = 0.0  # 0: the optimiser's usual one
    momentum: Decay = 0.9  # also Adam's beta1
    beta2: Decay = 0.99
    tau: Annotated[float, Field(ge=1e-30, le=limits.REAL)] = 0.01  # Adam adds it to the root of its second moment


class UploadSettings(Section):
    bits: Literal[4, 8, 16, 32] = 32  # 32: as the method made it


class PrivacySettings(Section):
    epsilon: Annotated[float, Field(ge=0, le=MOST_EPSILON)] = 0.0  # 0: no privacy
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    clip: Annotated[float, Field(ge=1 / MOST_CLIP, le=MOST_CLIP)] = 1.0  # the length of an update or of a feature

    @model_validator(mode="after")
    def _can_be_accounted(self) -> Self:
        if 0 < self.epsilon < LEAST_EPSILON:
            raise ValueError(f"privacy.epsilon is {self.epsilon:g}, and the least is {LEAST_EPSILON}. Raise it")
        return self


class RunSettings(Section):
    shots: Shots = 5  # all: the later tasks have as many images as the base task
    seed: Seed = 0
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    tf32: bool = False  # on CUDA, fp32 products may round their factors to 10 bits
    follow: Literal["paper", "release"] = "paper"  # release: the settings in the method's [release] table
    augment: Literal["crop", "flip", "none"] = "crop"  # for methods on the ViT
    crops: Literal["clamped", "torchvision"] = "clamped"  # a crop that does not fit is cut down, or drawn again
    query: Literal["view", "uncropped"] = "view"  # the image that a prompt method's training query comes from
    data: DataSettings = DataSettings()
    split: SplitSettings
    federation: FederationSettings = FederationSettings()
    backbone: BackboneSettings = BackboneSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    tuning: TuningSettings = TuningSettings()
    client: ClientSettings = ClientSettings()
    server: ServerSettings = ServerSettings()
    upload: UploadSettings = UploadSettings()
    privacy: PrivacySettings = PrivacySettings()


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        if dot:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested


MOST_PROBLEMS = 20  # in one message
M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], values: Mapping[str, Any], prefix: str = "", what: str = "setting") -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [_in_words(problem, model, prefix) for problem in error.errors()[:MOST_PROBLEMS]]
        raise UserError(f"Invalid {what}: {'; '.join(problems)}.") from error


def _in_words(problem: Mapping[str, Any], model: type[BaseModel], prefix: str) -> str:
    key, kind = prefix + ".".join(map(str, problem["loc"])), problem["type"]
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind == "missing":
        return f"{key} is missing"
    if kind == "extra_forbidden":
        hint = suggestion(str(problem["loc"][-1]), key_names(model))
        return f"{key} is not a known key" + (f" (did you mean '{hint}'?)" if hint else "")
    if kind == "too_long":
        return f"{key} has {len(problem['input']):,} items, and the limit is {problem['ctx']['max_length']:,}"
    value = reprlib.repr(problem["input"])
    if kind == "less_than_equal" and problem["ctx"]["le"] > 1:
        return f"{key} is {value}, and the limit is {problem['ctx']['le']:,}"
    return f"{key} is {value}, but {problem['msg'].replace('Input', 'it', 1)}"


@cache
def key_names(model: type[BaseModel]) -> set[str]:
    """The keys of a model and of the models within it, without their sections."""
    schema = model.model_json_schema()
    return {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", {})}
