"""What is published about methods, data sets and backbones: their citations, and what a checkpoint has seen."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from ffscil.errors import UserError
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.registry import MethodInfo, find_dataset
from ffscil.reporting.render.table import Name
from ffscil.reporting.sources.entry import backbone_kind
from ffscil.runs.record import Record

BIBTEX_KEY = re.compile(r"@\w+\s*\{\s*([A-Za-z0-9_:./+-]+)\s*,")
CHECKPOINT_SETTINGS = {"vit": ("backbone.name", "backbone.weights"), "cnn": ("backbone.cnn", "backbone.cnn_weights")}


@cache
def _facts(file: str) -> dict[str, Any]:
    return read_toml(package_dir("ffscil.reporting") / f"{file}.toml")


def method_citations(method: MethodInfo) -> list[str]:
    if not method.bibtex:
        key = _facts("literature")["methods"].get(method.name)
        return [key] if key and not method.source_hash else []
    keys = BIBTEX_KEY.findall(method.bibtex)
    if not keys or method.bibtex.count("{") != method.bibtex.count("}"):
        raise UserError(
            f"The bibtex of {method.name} is no whole BibTeX entry. Write it as @article{{key, title = {{...}}, ...}}."
        )
    return keys


def dataset_citations(dataset: str) -> list[str]:
    key = _facts("literature")["datasets"].get(dataset)
    return [key] if key else []


def backbone_name(description: str) -> Name:
    """Give a record's description of its backbone the name that papers use, as in "DINOv2-S at 112 px"."""
    checkpoint, _, rest = description.partition(" ")
    known = _facts("literature")["backbones"].get(checkpoint.removeprefix("timm/"))
    return Name(description, f"{known['label']} {rest}".strip(), cites=known["cites"]) if known else Name(description)


def bibliography(methods: Iterable[MethodInfo]) -> str:
    """Give every built-in entry, so that one file serves all reports of a paper, and then these plug-ins' own."""
    own = {tuple(method_citations(method)): method.bibtex.strip() for method in methods if method.bibtex}
    built_in = (package_dir("ffscil.reporting") / "references.bib").read_text(encoding="utf-8")
    return built_in + "".join(f"\n{entry}\n" for entry in own.values())


def _pretraining_note(name: str, weights: str, datasets: list[str]) -> str:
    if weights == "random":
        return f"{name.removeprefix('timm/').partition('.')[0]} starts from random weights, so it has seen no class."
    known = _facts("pretraining")["checkpoints"]
    checkpoint = known.get(name) or known.get(f"timm/{name}")
    if weights != "pretrained" or not checkpoint:
        source = name if weights == "pretrained" else weights
        return f"What {source} was pretrained on is unknown here, so it may have seen any of these classes."
    overlap = _facts("pretraining")["overlap"][checkpoint["images"]]
    seen = [
        overlap.get(one, f"its overlap with the classes of {find_dataset(one).label} is unknown") for one in datasets
    ]
    return f"{name} was pretrained {checkpoint['how']}: {'; '.join(seen)}."


def pretraining_notes(records: Iterable[Record]) -> list[str]:
    """Say, for each checkpoint of these runs, which of the data's classes it may have seen."""
    datasets: dict[tuple[str, str], set[str]] = {}
    for record in records:
        name, weights = (record.settings[key] for key in CHECKPOINT_SETTINGS[backbone_kind(record)])
        datasets.setdefault((name, weights), set()).add(record.dataset)
    return [_pretraining_note(name, weights, sorted(used)) for (name, weights), used in sorted(datasets.items())]
