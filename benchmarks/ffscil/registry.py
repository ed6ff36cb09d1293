"""Methods, data sets and profiles by name. Nothing here imports torch until a method's code is asked for."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ffscil.errors import RunFailed, UserError, match_name
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.plugins import Source, read_source, run_plugin, user_traceback

if TYPE_CHECKING:
    from ffscil.method import Method
    from ffscil.settings import Precision

ENTRY_POINT_GROUP = "ffscil.methods"


@dataclass(frozen=True)
class MethodInfo:
    """What the harness knows of a method without running it.

    A plug-in sets it as its class's `info`, and a built-in method has it in its TOML file. Only the name is required.
    """

    name: str
    """The name that commands take, as in `--method`."""
    label: str = ""
    """The name that tables show. If it is empty, they show `name`."""
    version: int = 1
    """Raise it when a built-in method's mathematics changes, so that stored runs are not reused."""
    backbone: Literal["vit", "cnn"] = "vit"
    """The kind of network that the method gets as `self.backbone`."""
    trainable: str = "None"
    """What the method trains, for the column of that name in Table 1."""
    sends: str = "not stated"
    """What its clients upload, in words."""
    keeps: str = "not stated"
    """What it stores between tasks besides its model, in words."""
    order: int = 50
    """Rows are sorted by it. UOPP, the paper's last row, has 100."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The default of each setting. A plug-in may give them in its `Settings` instead."""
    presets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings that replace the defaults, under "PROFILE", "PROFILE/DATASET", "PROFILE/own" or "PROFILE/many-shot"."""
    grid: dict[str, list[Any]] = field(default_factory=dict)
    """The values of each setting that `ffscil tune` tries."""
    few_shot_settings: list[str] = field(default_factory=list)
    """The settings that cannot affect the base task. Runs that differ only in these share that task."""
    release: dict[str, Any] = field(default_factory=dict)
    """The settings that `follow=release` switches on."""
    adaptation_settings: list[str] = field(default_factory=list)
    """If there are any, they are the only settings that the base task's rounds use, so runs can share those rounds."""
    text_encoders: list[str] = field(default_factory=list)
    """The settings that name a text encoder, which `ffscil fetch` then gathers."""
    work: dict[str, Any] = field(default_factory=dict)
    """It has no effect, since `--dry-run` estimates from measured runs."""
    only_with: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a setting that acts only while other settings have certain values, those values."""
    control_of: str = ""
    """The method whose base rounds this one shares, and whose presets it takes."""
    source_hash: str = ""
    """The hash of a plug-in's files. The registry fills it in."""
    on_request: bool = False
    """Whether it runs only where an experiment or `--methods` names it, so that Table 1 stays quick."""
    ceiling: bool = False
    """Whether it is an upper bound, which breaks the protocol to show what is possible. It is never bold."""
    meant_to_forget: bool = False
    """Whether it is a baseline that shows forgetting, so that a report does not mark its row as doubtful for that."""
    remedies: dict[str, str] = field(default_factory=dict)
    """By setting, what a table says of a run that departs from that default to make up for a small profile."""
    untuned_in: list[str] = field(default_factory=list)
    """Each "PROFILE" or "PROFILE/own" whose preset lacks the search that the other methods had."""
    keeps_images: bool = False
    """Whether it stores real training images between tasks. Its rows are then marked."""
    reveals_images: bool = False
    """Whether the server can read or rebuild a client's images from its uploads. A real site must then consent."""
    departures: list[str] = field(default_factory=list)
    """One sentence for each way in which the method, with its defaults, departs from its paper."""
    bibtex: str = ""
    """A plug-in's BibTeX entry, which its rows then cite."""
    uses_names: bool = False
    """Whether it knows classes by their names, through the backbone's text tower. Its rows then stand apart."""
    needs_pretraining: bool = False
    """Whether it rests on CLIP's towers being aligned, so that `ffscil check` cannot ask it to learn on random ones."""
    needs_fp32: bool = False
    """Whether a loss rests on differences that bf16 rounds away, so that precision=auto must mean fp32."""

    def precision(self, setting: Precision) -> Precision:
        """Give the precision to ask of the device, for a run with this setting."""
        return "fp32" if self.needs_fp32 and setting == "auto" else setting


@dataclass(frozen=True)
class MethodEntry:
    """A registered method. Its class is imported only when `load` is called."""

    info: MethodInfo
    load: Callable[[], type[Method]]
    source: Source | None = None  # a plug-in's


@dataclass(frozen=True)
class DatasetInfo:
    """What the harness knows of a data set without reading it."""

    name: str
    label: str
    about: str
    settings: dict[str, Any]
    is_benchmark: bool = False  # a public data set of the literature, on which a profile's `benchmark_shots` holds
    known_copies: dict[str, str] = field(default_factory=dict)  # by fingerprint, what a table must say that a copy has


@dataclass(frozen=True)
class Profile:
    """A scale of experiments, which gives every method the same data, rounds and backbones."""

    name: str
    about: str
    dataset: str
    seeds: list[int]
    settings: dict[str, Any]
    training: dict[str, Any] = field(default_factory=dict)  # for every method that has a setting of that name
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    tuning: dict[str, Any] = field(default_factory=dict)  # settings that `tune` changes, to make trials cheaper
    stand_in: bool = False  # whether experiments use `dataset` in place of those that they name
    gigabytes_per_run: float = 3.0  # what a run asks of Ray
    benchmark_shots: str = "shared"  # federation.few_shot_images on the benchmarks
    presets_of: str = ""  # the profile whose presets hold here too, unless a method has its own for this one


_plugins: dict[str, MethodEntry] = {}
_plugin_files: set[Path] = set()


def _described(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.stem.replace("_", "-"): read_toml(path) for path in sorted(folder.glob("*.toml"))}


def _built_in(name: str, description: dict[str, Any]) -> MethodEntry:
    class_name = description.pop("class")
    module = f"ffscil.methods.{name.replace('-', '_')}"
    return MethodEntry(MethodInfo(name, **description), lambda: getattr(import_module(module), class_name))


@cache
def built_in_methods() -> dict[str, MethodEntry]:
    entries = [_built_in(*item) for item in _described(package_dir("ffscil.methods")).items()]
    return {entry.info.name: entry for entry in sorted(entries, key=lambda entry: entry.info.order)}


def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def method_names() -> list[str]:
    return list(dict.fromkeys([*built_in_methods(), *_entry_points(), *_plugins]))


def usual_method_names() -> list[str]:
    """List the methods of an experiment that names none."""
    on_request = {name for name, entry in loaded_methods().items() if entry.info.on_request}
    return [name for name in method_names() if name not in on_request]


def loaded_methods() -> dict[str, MethodEntry]:
    """Give the methods that can be described without importing anything."""
    return built_in_methods() | _plugins


def find_method(name: str) -> MethodEntry:
    if name not in loaded_methods():  # asking the installed packages is slow
        name = match_name("method", name, method_names())
    if name not in loaded_methods():
        _load_installed(_entry_points()[name])
    return loaded_methods()[name]


def _load_installed(point: EntryPoint) -> None:
    try:
        method = point.load()
        path = Path(inspect.getfile(method)).resolve()
        depth = method.__module__.count(".")
        if path.name == "__init__.py":
            depth += 1
        _register(method, point.name, read_source(path, path.parents[depth]))
    except Exception as error:
        package = point.module.partition(".")[0]
        files = {Path(frame.filename).resolve() for frame in traceback.extract_tb(error.__traceback__)}
        files |= {Path(error.filename or "")} if isinstance(error, SyntaxError) else set()
        own = [file for file in files if package in file.with_suffix("").parts]
        shown = user_traceback(error, own) or f" {error!r}"
        raise UserError(f"The installed method '{point.name}' does not load. Mend or uninstall it:{shown}") from error


def _register(method: type[Method], name: str, source: Source) -> None:
    if name in built_in_methods():
        raise UserError(f"A plug-in calls its method '{name}', which is a built-in method. Give it another name.")
    if not hasattr(getattr(method, "Settings", None), "model_fields"):
        raise UserError(
            f"{method.__name__} in {source.main} must be a subclass of Method, and its Settings one of Section."
        )
    fields = method.Settings.model_fields
    defaults = {key: spec.get_default() for key, spec in fields.items() if not spec.is_required()}
    info = replace(
        method.info,
        name=name,
        label=method.info.label or name,
        defaults=defaults | method.info.defaults,
        source_hash=source.hash,
    )
    _plugins[name] = MethodEntry(info, lambda: method, source)


def plugin_files() -> list[Path]:
    return sorted(_plugin_files)


def plugin_sources() -> list[Source]:
    """Give the source of each file that was loaded as a plug-in."""
    sources = {entry.source.main: entry.source for entry in _plugins.values() if entry.source}
    return [sources[path] for path in plugin_files() if path in sources]


def load_plugins(files: Iterable[str | Path]) -> None:
    """Register every class in these Python files that has an `info = MethodInfo(...)` of its own.

    A file that was loaded before is loaded again if its source has been edited since.
    """
    for path in (Path(os.path.expanduser(file)).resolve() for file in files):
        if read_source(path, path.parent) in plugin_sources():
            continue
        module, source = run_plugin(path)
        classes: list[Any] = [
            c for c in vars(module).values() if isinstance(c, type) and c.__module__ == module.__name__
        ]
        methods = [c for c in classes if isinstance(vars(c).get("info"), MethodInfo)]
        if not methods:
            raise UserError(f"The plug-in {path} defines no method. Subclass Method and set `info = MethodInfo(...)`.")
        for name in [name for name, entry in _plugins.items() if entry.source and entry.source.main == path]:
            del _plugins[name]
        for method in methods:
            _register(method, method.info.name, source)
        _plugin_files.add(path)


@contextmanager
def showing_plugin_errors() -> Iterator[None]:
    """An error that passed through a plug-in's code fails the run, with the user's own lines and none of ours."""
    try:
        yield
    except (UserError, RunFailed, MemoryError):
        raise
    except Exception as error:
        files = {path for entry in _plugins.values() if entry.source for path in entry.source.files}
        if shown := user_traceback(error, files):
            raise RunFailed(f"The plug-in stopped with an error. Correct it and try again:{shown}") from error
        raise


@cache
def datasets() -> dict[str, DatasetInfo]:
    return {name: DatasetInfo(name, **about) for name, about in _described(package_dir("ffscil.datasets")).items()}


def find_dataset(name: str) -> DatasetInfo:
    return datasets()[match_name("data set", name, datasets())]


@cache
def studies() -> dict[str, dict[str, Any]]:
    """Give the companion studies. Each one's file names its class, which is imported only when it is asked for."""
    return _described(package_dir("ffscil.experiments") / "studies")


@cache
def profiles() -> dict[str, Profile]:
    folder = package_dir("ffscil.experiments") / "profiles"
    return {name: Profile(name, **about) for name, about in _described(folder).items()}


def find_profile(name: str) -> Profile:
    return profiles()[match_name("profile", name, profiles())]
