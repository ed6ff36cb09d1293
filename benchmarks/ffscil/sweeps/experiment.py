"""Experiment files: which runs to make, and which tables and figures to make of them."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from ffscil.errors import UserError, match_name, suggestion, unknown
from ffscil.io import limits
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.plan import RunPlan, default_settings, describe, plan_run, shot_rule, with_class_order, with_dotted_keys
from ffscil.registry import (
    MethodInfo,
    find_dataset,
    find_method,
    find_profile,
    method_names,
    studies,
    usual_method_names,
)
from ffscil.settings import Section, Seed, validated
from ffscil.sweeps.grid import checked_grid, point_count, point_text, points
from ffscil.sweeps.request_checks import check_method_settings, check_size, check_swept_settings, stated_seeds
from ffscil.sweeps.tuned import Tuned

Names = Annotated[list[str], Field(max_length=limits.LIST_ITEMS)]
Paragraph = Annotated[str, AfterValidator(lambda text: " ".join(text.split()))]  # however the file breaks its lines
GivenGrid = Annotated[dict[str, Any], AfterValidator(checked_grid)]


class Variant(Section):
    """One set of runs: every method and seed under these settings."""

    name: str = Field(min_length=1)
    label: str = ""  # in tables; the name if empty
    latex_label: str = ""  # in LaTeX tables, in place of the label; it is not escaped, so it may hold mathematics
    group: str = ""  # a heading above it
    dataset: str = ""
    methods: Names = Field(default=[])  # if empty, the experiment's
    settings: dict[str, Any] = Field(default={})
    # Settings that hold in one profile alone, by the names that a method's presets have, such as "laptop/own".
    presets: dict[str, dict[str, Any]] = Field(default={})
    marks: Names = Field(default=[])  # the parts that it has, for an ablation table
    single_seed: bool = False
    grid: GivenGrid = Field(default={})  # added to the experiment's
    # No file gives these two. `at` sets them.
    _origin: "Variant | None" = PrivateAttr(default=None)
    _point: dict[str, Any] = PrivateAttr(default={})

    @property
    def origin(self) -> "Variant":
        """Give the variant as the file has it, before its grid was spelt out."""
        return self._origin or self

    @property
    def point(self) -> dict[str, Any]:
        """Give its value of each setting that a grid sweeps."""
        return self._point

    def at(self, point: dict[str, Any]) -> "Variant":
        """Make the variant at one point of its grid."""
        if not point:
            return self
        own_label = self.label or ("" if self.name == "default" else self.name)
        changes = {
            "name": point_text(point) if self.name == "default" else f"{self.name}, {point_text(point)}",
            "label": ", ".join(filter(None, [own_label, point_text(point)])),
            "settings": with_dotted_keys(self.settings) | point,
            "grid": {},
        }
        variant = self.model_copy(update=changes)
        variant._origin, variant._point = self, point
        return variant

    @field_validator("dataset")
    @classmethod
    def _known_spelling(cls, name: str) -> str:
        return name and find_dataset(name).name


class Output(Section):
    name: str = Field(pattern=r"^[\w-]+$", max_length=100)
    kind: Literal[
        "sessions", "summary", "ablation", "times", "costs", "client-memory", "server-memory", "published",
        "paired", "curves", "heatmap", "bytes", "partition", "grid", "classes", "sites", "confusions",
        "add-ons", "upload-bytes", "epsilon", "fcil", "loss", "confusion-matrix", "tsne",
    ]  # fmt: skip
    title: str = ""
    variants: Names = Field(default=[])  # if empty, all
    metrics: list[Literal["accuracy", "base", "novel", "harmonic", "novel_loss"]] = Field(
        default=["accuracy"], min_length=1, max_length=limits.LIST_ITEMS
    )
    heading: str = ""  # of the column that names the variant
    parts: Names = Field(default=[])  # an ablation table's columns of marks
    compare: bool = False  # variants compete in one block, with the reference method's last as the reference
    published: Names = Field(default=[])  # the paper's tables to show with it
    by_backbone: bool = False  # the rows of a sessions table are grouped under their backbone
    show: bool = False  # on the terminal too
    setting: str = ""  # on the horizontal axis of a grid; if empty, the first that is swept
    axis: str = ""  # the name of that axis; if empty, it is made from the setting's
    note: Paragraph = ""  # what a reader must know: under a table, or in a figure's caption
    details: Paragraph = ""  # what the appendix says of this table or figure

    def over(self, variants: Sequence[Variant]) -> "Output":
        """Make the output for variants whose grids are spelt out, or raise ValueError if it cannot show them."""
        names = self.variants or dict.fromkeys(variant.origin.name for variant in variants)
        shown = [variant for name in names for variant in variants if variant.origin.name == name]
        if self.kind != "grid":
            if self.setting:
                raise ValueError(f"the output '{self.name}' has a setting, which only the kind 'grid' takes")
            return self.model_copy(update={"variants": [variant.name for variant in shown] if self.variants else []})
        swept = list(dict.fromkeys(key for variant in shown for key in variant.point))
        if not swept:
            raise ValueError(f"the output '{self.name}' has no grid to show. Add one, as in grid.shots = [1, 5]")
        (setting,) = with_dotted_keys({self.setting or swept[0]: None})
        if setting not in swept:
            raise ValueError(str(unknown("setting of the grid", self.setting, swept)).rstrip("."))
        for variant in shown:
            if self.variants and setting not in variant.point:
                raise ValueError(f"the output '{self.name}' names '{variant.origin.name}', whose grid lacks {setting}")
        names = [variant.name for variant in shown if setting in variant.point]
        return self.model_copy(update={"variants": names, "setting": setting})


class Experiment(Section):
    about: str = ""
    methods: Names = Field(default=[])  # if empty, all
    seeds: list[Seed] = Field(default=[], max_length=limits.SEEDS)  # if empty, the profile's
    reference: str = "uopp"  # Gap is measured from this method
    # Class means on each kind of backbone, which reports check session 0 against and show whatever --methods says.
    floor: str | Names = Field(default=["fed-ncm", "fed-ncm-cnn"])
    settings: dict[str, Any] = Field(default={})
    benchmark_shots: Literal["", "shared", "own"] = ""  # whose shots they are on a benchmark; if empty, the profile's
    grid: GivenGrid = Field(default={})  # each variant runs at every combination of these values
    variants: list[Variant] = Field(default=[Variant(name="default")], min_length=1, max_length=limits.LIST_ITEMS)
    outputs: list[Output] = Field(
        default=[Output(name="accuracy", kind="sessions", title="Accuracy", show=True)], max_length=limits.LIST_ITEMS
    )

    def floors(self) -> list[MethodInfo]:
        names = [self.floor] if isinstance(self.floor, str) else self.floor
        return [find_method(name).info for name in names if name]

    def with_grids_spelt_out(self) -> Self:
        """Make a variant of each point, which is all that sweeps and reports need to know of a grid."""
        variants = self._points_as_variants()
        outputs = [output.over(variants) for output in self.outputs]
        return self.model_copy(update={"grid": {}, "variants": variants, "outputs": outputs})

    def _points_as_variants(self) -> list[Variant]:
        return [variant.at(point) for variant in self.variants for point in points(self.grid | variant.grid)]

    @field_validator("reference")
    @classmethod
    def _known_spelling(cls, name: str) -> str:
        """A name that is like no other may be a plug-in's, which a report need not load."""
        try:
            return match_name("method", name, method_names())
        except UserError:
            if suggestion(name, method_names(), likeness=0.75):
                raise
        return name

    @model_validator(mode="after")
    def _one_statement_of_seeds(self) -> Self:
        for variant in self.variants:
            if "seed" in with_dotted_keys(variant.settings):
                raise ValueError(
                    f"the variant '{variant.name}' sets a seed, but all variants run on the same seeds. List them at "
                    "the top of the file, as in seeds = [0, 1]"
                )
        settings = with_dotted_keys(self.settings)
        if "seed" in settings and self.seeds not in ([], [settings["seed"]]):
            raise ValueError("it has both a list of seeds and a seed in its settings. Remove the second")
        return self

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        for named in (self.variants, self.outputs):
            if len({one.name for one in named}) < len(named):
                raise ValueError("two variants or two outputs have the same name. Rename one")
        if len({output.name.lower() for output in self.outputs}) < len(self.outputs):
            raise ValueError("two outputs' names differ only in case, so their files would collide. Rename one")
        known = [variant.name for variant in self.variants]
        for name in (name for output in self.outputs for name in output.variants if name not in known):
            raise ValueError(str(unknown("variant", name, known)).rstrip("."))
        return self

    @model_validator(mode="after")
    def _grids_fit(self) -> Self:
        if sum(point_count(self.grid | variant.grid) for variant in self.variants) > limits.LIST_ITEMS:
            raise ValueError(
                f"its grids have more than the limit of {limits.LIST_ITEMS:,} points, over all variants. Sweep fewer "
                "values, or give each setting a variant with a grid of its own"
            )
        pairs = [(self.settings, self.grid), *((one.settings, self.grid | one.grid) for one in self.variants)]
        for settings, grid in pairs:
            if both := [key for key in with_dotted_keys(settings) if key in grid]:
                raise ValueError(f"{both[0]} is both in a grid and in the settings. Remove one")
        variants = self._points_as_variants()
        if len({variant.name for variant in variants}) < len(variants):
            raise ValueError("a variant has the name of a point of a grid. Rename it")
        for output in self.outputs:
            output.over(variants)
        return self


def experiment_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(package_dir("ffscil.experiments").glob("*.toml"))}


def _is_path(name_or_path: str) -> bool:
    return name_or_path.lower().endswith(".toml") or "/" in name_or_path


def load_experiment(name_or_path: str) -> Experiment:
    if _is_path(name_or_path):
        path = Path(os.path.expanduser(name_or_path))
    else:
        name = match_name("experiment", name_or_path, [*experiment_files(), *studies()])
        if name in studies():
            raise UserError(f"{name} is a study, and has no experiment file. Give its name to `ffscil sweep`.")
        path = experiment_files()[name]
    if not (content := read_toml(path)):
        raise UserError(f"The experiment {path} is empty. Give it at least an `about` line or a list of `methods`.")
    return validated(Experiment, content, what=f"experiment {path}").with_grids_spelt_out()


@dataclass(frozen=True)
class Request:
    """An experiment as one command asks for it."""

    source: str
    experiment: Experiment
    profile: str
    dataset: str | None = None
    methods: Sequence[str] = ()
    seeds: Sequence[int] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    arguments: Sequence[str] = ()  # further words that a command needs to make the same runs
    ours: str | None = None  # the method of the last row, which replaces the experiment's `reference`
    tuned: Sequence[Tuned] = ()  # at most one for each method and data set

    @property
    def name(self) -> str:
        return Path(self.source).stem

    @property
    def is_built_in(self) -> bool:
        return not _is_path(self.source)

    def with_stated_seed(self) -> Self:
        """Take a `seed` among the settings as `--seeds` would be taken. The command's seeds win over the file's."""
        overrides, settings = with_dotted_keys(self.overrides), with_dotted_keys(self.experiment.settings)
        seeds = stated_seeds(self.seeds, overrides)
        if "seed" in overrides or "seed" not in settings:
            return replace(self, seeds=seeds)
        of_file = stated_seeds([], settings)
        if seeds in ([], of_file):
            return replace(self, seeds=of_file)
        del settings["seed"]  # or captions would name it
        return replace(self, experiment=self.experiment.model_copy(update={"settings": settings}))

    def _method_names(self) -> list[str]:
        return list(dict.fromkeys(method.name for variant in self.variants() for method in self.methods_of(variant)))

    def including_ours(self) -> Self:
        """Add `--ours` to the command's list of methods, or else to the experiment's. A variant's list stays."""
        if not self.ours:
            return self
        ours, experiment = find_method(self.ours).info.name, self.experiment
        request = replace(self, ours=ours)
        if self.methods and ours not in request._method_names():
            request = replace(request, methods=[*self.methods, ours])
        elif experiment.methods and ours not in request._method_names():
            methods = [*experiment.methods, ours]
            request = replace(request, experiment=experiment.model_copy(update={"methods": methods}))
        if ours not in request._method_names():
            others = ", ".join(replace(request, methods=())._method_names())
            raise UserError(
                f"--ours {ours} has no row in the experiment {self.name}, whose variants each list their own methods: "
                f"{others}. Name one of those, or add a variant for {ours} to an experiment file of your own."
            )
        return request

    def wanted_seeds(self, variant: Variant) -> list[int]:
        stated = [self.overrides["seed"]] if "seed" in self.overrides else []
        seeds = list(dict.fromkeys(self.seeds or stated or self.experiment.seeds or find_profile(self.profile).seeds))
        return seeds[:1] if variant.single_seed else seeds

    def variants(self) -> list[Variant]:
        """With --dataset naming one of the experiment's own data sets, the others are left out."""
        chosen = self.dataset and find_dataset(self.dataset).name
        if any(variant.dataset == chosen for variant in self.experiment.variants):
            return [variant for variant in self.experiment.variants if variant.dataset in ("", chosen)]
        return self.experiment.variants

    def dataset_of(self, variant: Variant) -> str:
        profile = find_profile(self.profile)
        return find_dataset(self.dataset or (not profile.stand_in and variant.dataset) or profile.dataset).name

    def methods_of(self, variant: Variant) -> list[MethodInfo]:
        named = [
            find_method(name).info
            for name in variant.methods or self.methods or self.experiment.methods or usual_method_names()
        ]
        asked = {find_method(name).info.name for name in self.methods}
        return list({info.name: info for info in named if not asked or info.name in asked}.values())

    def stated_settings(self, variant: Variant) -> dict[str, Any]:
        return (
            with_dotted_keys(self.experiment.settings)
            | with_dotted_keys(self.overrides)
            | with_dotted_keys(variant.settings)
        )

    def tuned_for_method(self, method: str) -> list[Tuned]:
        return [tuned for tuned in self.tuned if tuned.method == method]

    def tuned_for(self, method: str, dataset: str) -> Tuned | None:
        """Find the choice that was made on this data set. A method's only choice holds on every data set."""
        choices = self.tuned_for_method(method)
        if len(choices) < 2:
            return next(iter(choices), None)
        for tuned in choices:
            if tuned.dataset == dataset:
                return tuned
        others = ", ".join(tuned.dataset for tuned in choices)
        raise UserError(
            f"--tuned gives {method} a choice for each of {others}, but none for {dataset}. Tune it with --dataset "
            f"{dataset} and add that file, or give one file for all data sets."
        )

    def plan(self, variant: Variant, method: MethodInfo, seed: int) -> RunPlan:
        """A setting of the experiment's or the user's under `method.` applies to the methods that have it."""
        dataset, profile = self.dataset_of(variant), find_profile(self.profile)
        known = default_settings(method, profile, dataset)
        # A tuned choice stands where a preset would, below every stated setting.
        tuned = self.tuned_for(method.name, dataset)
        given = (tuned.overrides if tuned else {}) | with_class_order(self.stated_settings(variant))
        if rule := self.experiment.benchmark_shots:
            given = shot_rule(replace(profile, benchmark_shots=rule), dataset, given) | given

        def planned(settings: dict[str, Any]) -> RunPlan:
            own = {key: value for key, value in settings.items() if key in known or not key.startswith("method.")}
            return plan_run(method, self.profile, dataset, own | {"seed": seed})

        plan = planned(given)
        named = (with_dotted_keys(variant.presets.get(name, {})) for name in plan.preset_names)
        presets = {key: value for preset in named for key, value in preset.items()}
        return planned(presets | given) if presets else plan

    def check(self) -> None:
        check_size(self)
        check_swept_settings(self)
        check_method_settings(self)

    def plans(self) -> list[RunPlan]:
        """Plan each run once, however many variants share it."""
        self.check()
        return list({plan.command: plan for plan in self._all_plans()}.values())

    def _all_plans(self) -> Iterator[RunPlan]:
        for variant in self.variants():
            for seed in self.wanted_seeds(variant):
                yield from (self.plan(variant, method, seed) for method in self.methods_of(variant))

    def sweep_command(self, methods: Sequence[str], seeds: Sequence[int]) -> str:
        try:
            check_method_settings(replace(self, methods=methods))
        except UserError:  # a setting is for a method whose runs are finished, and the sweep will pass over those
            methods = self.methods
        words = ["ffscil", "sweep", self.source, "--profile", self.profile]
        if methods:
            words += ["--methods", ",".join(methods)]
        words += ["--seeds", ",".join(map(str, seeds)), *(["--dataset", self.dataset] if self.dataset else [])]
        words += [word for key, value in self.overrides.items() for word in ("--set", describe({key: value}))]
        return shlex.join([*words, *self.arguments])
