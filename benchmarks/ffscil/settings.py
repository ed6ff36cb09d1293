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
Precision = Literal["auto", "fp32", "bf16"]

FULL_BITS = 32
LEAST_EPSILON, MOST_EPSILON = 0.01, 10**12
MOST_CLIP = 10**6


class Section(BaseModel):
    """A group of settings. It is frozen and strictly typed, and it refuses unknown keys.

    A docstring below a field describes that setting, and `ffscil list settings` prints it.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class SplitSettings(Section):
    """How the classes are cut into tasks, and how many images they have."""

    base_classes: int | str
    """The number of classes in the base task. With "auto" it has 60% of them."""
    ways: int | str
    """The number of classes in each few-shot task. With "auto" there are at most 8 such tasks."""
    tasks: Natural = 0
    """If it is not 0, the classes form this many equal tasks, in place of base_classes and ways."""
    few_shot_tasks: Natural = 0
    """The number of few-shot tasks. With 0 there are as many as the classes allow."""
    base_images: Natural = 0
    """The most training images of a base class, and under shots=all of every class. With 0 it has all."""
    test_images: Natural = 0
    """The most test images of a class. With 0 it has all."""
    shuffle_classes: bool = False
    """Whether the seed shuffles the classes, which otherwise come in the data set's order."""
    class_order: list[str] = Field(default=[], max_length=limits.COUNT)
    """All the classes' names in their order of arrival, as a list or as a text file with one name on each line."""

    @model_validator(mode="after")
    def _counts_or_auto(self) -> Self:
        for key, value in (("base_classes", self.base_classes), ("ways", self.ways)):
            if value != "auto" and not (isinstance(value, int) and value >= 1):
                raise ValueError(f"split.{key} is {value!r}, but it should be at least 1, or auto")
            if isinstance(value, int) and value > limits.COUNT:
                raise ValueError(f"split.{key} is {value:,}, and the limit is {limits.COUNT:,}")
        if self.class_order and self.shuffle_classes:
            raise ValueError("split.shuffle_classes would undo split.class_order. Leave out one of them")
        if self.tasks == 1:
            raise ValueError("split.tasks is 1, but incremental learning needs at least 2. Raise it")
        return self


class DataSettings(Section):
    """How a data set is read."""

    allow_partial: bool = False
    """Whether an incomplete copy of a benchmark is accepted. Its tables are then marked as partial."""
    skip_unreadable: bool = False
    """Whether damaged images are left out and named. Otherwise they stop the run."""
    index_lists: str = ""
    """The folder of the community's session_N.txt files, which fix the training images of each task."""
    image_side: Annotated[int, Field(ge=32, le=limits.SIDE)] = 128
    """The side, in pixels, at which images of mixed sizes are stored."""
    fit: Literal["crop", "squash"] = "crop"
    """How an image becomes square: "crop" keeps its centre, and "squash" resizes the whole of it."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of each class that is held out for the test, where the data has no split."""
    held_out_images: Natural = 0
    """The most images of a class that are held out, where the data has no split. With 0 only the share counts."""
    pixel_range: str = "auto"
    """The values of deep and float images that become black and white, as LOW,HIGH, or "auto"."""
    encoding: Encoding = ""
    """The encoding of a zip archive's names, and of text files without a byte order mark. If empty, it is UTF-8."""
    order: Literal["canonical", "own"] = "canonical"
    """With "own", a copy of CIFAR-100 keeps its own order of images and its own fingerprint."""
    digits_in_words: bool = False
    """Whether the bundled digits have names such as "digit seven", which a method that uses names can read."""


class FederationSettings(Section):
    """The clients, the rounds, and how classes and images are partitioned among the clients."""

    clients: Clients = 20
    """The number of clients."""
    clients_per_round: Clients = 6
    """The number of clients that are drawn in each round."""
    named_sites: Literal["drawn", "all"] = "drawn"
    """Where the data names its sites, whether clients_per_round of them are "drawn" in a round, or "all" take part."""
    rounds: Rounds = 10
    """The number of rounds in each few-shot task."""
    base_rounds: Rounds = 10
    """The number of rounds in the base task."""
    class_share: Share = 0.6
    """The share of a task's classes that a drawn client holds. The UOPP paper calls it eta."""
    client_images: Natural = 0
    """The most images that a client trains on in a round. With 0 it trains on all."""
    class_share_max: Annotated[float, Field(ge=0, le=1)] = 0.0
    """If it is not 0, each client draws its share between class_share and this."""
    classes: Literal["redrawn", "fixed"] = "redrawn"
    """Whether a client's classes are "redrawn" in every round, or "fixed" for the task."""
    few_shot_images: Literal["shared", "own", "even", "dirichlet", "quantity"] = "shared"
    """Whose shots they are. With "own" each client draws its own, as in UOPP's release. With "shared" all holders of a
    class have the same ones. "even", "dirichlet" and "quantity" partition the shots among the clients."""
    base_images: Literal["shared", "even", "dirichlet", "quantity"] = "shared"
    """With "shared" all holders of a base class have all of its images. "even", "dirichlet" and "quantity" partition
    them among the clients."""
    alpha: Positive = 0.5
    """The concentration of a Dirichlet partition. FCIL papers call it beta."""
    client_classes: Count = 2
    """The number of a task's classes that each client holds in a quantity partition."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a drawn client misses its round."""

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
    """The ViT and the CNN that methods build on."""

    name: str = "google/vit-base-patch16-224"
    """The ViT or CLIP, as a name on the Hugging Face hub, a name in timm, or a folder."""
    weights: str = "pretrained"
    """The ViT's weights: "pretrained", "random", or a file."""
    size: Annotated[int, Field(ge=1, le=limits.SIDE)] = 224
    """The side of the ViT's input, in pixels."""
    normalise: Literal["checkpoint", "none"] = "checkpoint"
    """With "checkpoint" pixels are normalised as the weights ask. With "none" they stay between 0 and 1."""
    test_crop: Share = 1.0
    """The share of its side that an image keeps at its centre, unless it is a training crop."""
    cnn: str = "timm/resnet18.a1_in1k"
    """The CNN, as a name on the Hugging Face hub, a name in timm, or a folder."""
    cnn_weights: str = "random"
    """The CNN's weights: "pretrained", "random", or a file."""
    cnn_size: Annotated[int, Field(ge=0, le=limits.SIDE)] = 0
    """The side of the CNN's input, in pixels. With 0 it is that of the data set's images."""
    cnn_stem: Literal["standard", "small"] = "standard"
    """With "small" the CNN starts with a 3 x 3 convolution and no pooling, as is usual for 32 px images."""
    cnn_statistics: Literal["trained", "frozen"] = "trained"
    """Whether BatchNorm's running statistics are "trained" or "frozen"."""
    cnn_rate_ratio: Positive = 1.0
    """The CNN's learning rate divided by that of the layers on top of it."""
    cnn_last_norm: Literal["zero", "one"] = "zero"
    """The initial scale of each block's last BatchNorm, in a CNN that is trained from scratch."""
    cnn_normalise: Literal["checkpoint", "cifar"] = "checkpoint"
    """Whose pixel statistics a CNN that is trained from scratch uses."""


class EvaluationSettings(Section):
    """How the model is tested after each task."""

    batch_size: Count = 128
    """The number of images in a test batch, which votes as one under the released protocol."""
    released: bool = True
    """Whether the model is also scored under the released protocol."""
    shuffle: bool = True
    """Whether the released protocol shuffles a task's test images. Otherwise they keep the data's order."""
    curve_batch_sizes: list[Count] = Field(default=[1, 2, 8, 32, 128], max_length=limits.LIST_ITEMS)
    """The test batch sizes at which the last session is scored again, for `ffscil audit`."""
    every_round: bool = False
    """Whether a simulated run also scores its strict accuracy after each round. It changes no result."""


class TuningSettings(Section):
    """The stream of tasks that tuning cuts from the base classes."""

    enabled: bool = False
    """Whether the run is a trial on that stream. Only `ffscil tune` switches it on."""
    base_classes: Count = 40
    """The number of classes in the stream's base task."""
    ways: Count = 5
    """The number of classes in each of the stream's few-shot tasks."""
    few_shot_tasks: Count = 4
    """The number of the stream's few-shot tasks."""


class ClientSettings(Section):
    """The add-on that changes how a client trains."""

    proximal: Weight = 0.0
    """FedProx's mu, which pulls a client's parameters towards those that it downloaded. With 0 it is off."""


class ServerSettings(Section):
    """The add-on that changes how the server applies the merged update."""

    optimiser: Literal["none", "momentum", "adam"] = "none"
    """The server's optimiser: "momentum" is FedAvgM, and "adam" is FedAdam."""
    rate: Weight = 0.0
    """The server's learning rate. With 0 it is the optimiser's usual one."""
    momentum: Decay = 0.9
    """The server's momentum, which is also Adam's beta1."""
    beta2: Decay = 0.99
    """The decay of Adam's second moment."""
    tau: Annotated[float, Field(ge=1e-30, le=limits.REAL)] = 0.01
    """The constant that Adam adds to the root of its second moment."""


class UploadSettings(Section):
    """The add-on that quantises uploads."""

    bits: Literal[4, 8, 16, 32] = 32
    """The bits of each uploaded value. With 32 an upload travels as the method made it."""


class PrivacySettings(Section):
    """The add-on that gives each training image differential privacy against the server."""

    epsilon: Annotated[float, Field(ge=0, le=MOST_EPSILON)] = 0.0
    """The privacy budget of each training image. With 0 there is no privacy."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The chance that the bound of epsilon fails."""
    clip: Annotated[float, Field(ge=1 / MOST_CLIP, le=MOST_CLIP)] = 1.0
    """The length to which a client's update, or an image's feature, is clipped."""

    @model_validator(mode="after")
    def _can_be_accounted(self) -> Self:
        if 0 < self.epsilon < LEAST_EPSILON:
            raise ValueError(f"privacy.epsilon is {self.epsilon:g}, and the least is {LEAST_EPSILON}. Raise it")
        return self


class RunSettings(Section):
    """All settings of a run, apart from the method's own."""

    shots: Shots = 5
    """The number of images of a novel class. With "all" the later tasks have as many as the base task."""
    all_images: bool = False
    """Whether the run trains on every training image of every class, for a model to ship and not for a comparison."""
    seed: Seed = 0
    """The seed of all random draws."""
    device: str = "auto"
    """The device to compute on: auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """The precision of the backbone's passes. "auto" is bf16 where the device is fast at that and the method allows."""
    tf32: bool = False
    """Whether fp32 products on CUDA may round their factors to 10 bits."""
    compile: bool = False
    """Whether the ViT's blocks are compiled with torch.compile."""
    follow: Literal["paper", "release"] = "paper"
    """Whether a method follows its "paper", or its "release" where the two differ."""
    augment: Literal["crop", "flip", "none"] = "crop"
    """The training views of methods on the ViT: a resized "crop" with a flip, a "flip" alone, or "none"."""
    crops: Literal["clamped", "torchvision", "whole"] = "clamped"
    """Whether a random crop that does not fit is "clamped", or drawn again as in "torchvision". With "whole" no
    training view cuts anything off, and the image only shrinks and shifts."""
    query: Literal["view", "uncropped"] = "view"
    """Whether a prompt method takes its training query from the training "view" or from the "uncropped" image."""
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


def harness_settings(flat: Mapping[str, Any]) -> RunSettings:
    """Rebuild a run's settings from their dotted keys, leaving out its method's own."""
    return validated(RunSettings, {key: value for key, value in nest(flat).items() if key != "method"})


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
    """Give the keys of a model and of the models within it, without their sections."""
    schema = model.model_json_schema()
    return {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", {})}
