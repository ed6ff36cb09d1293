"""Mistakes that only an experiment and its command together can show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ffscil.errors import UserError, unknown
from ffscil.io import limits
from ffscil.plan import with_dotted_keys
from ffscil.registry import find_method, method_names, usual_method_names

if TYPE_CHECKING:
    from ffscil.sweeps.experiment import Request


def stated_seeds(seeds: Sequence[int], settings: Mapping[str, Any]) -> list[int]:
    """List the seeds of --seeds, or the `seed` among the settings, or none if neither names one."""
    limits.require_at_most(len(seeds), limits.SEEDS, "seeds", "--seeds", "Give fewer.")
    if "seed" not in settings:
        return list(seeds)
    seed = settings["seed"]
    if type(seed) is not int or seed < 0:
        raise UserError(f"seed is {seed!r}, and not a whole number. For several, give --seeds 0,1,2.")
    if list(seeds) not in ([], [seed]):
        raise UserError(f"--seeds and --set seed={seed} name different seeds. Leave one of them out.")
    return [seed]


def check_size(request: Request) -> None:
    usual = request.methods or request.experiment.methods or usual_method_names()
    runs = sum(len(request.wanted_seeds(variant)) * len(variant.methods or usual) for variant in request.variants())
    limits.require_at_most(
        runs, limits.RUNS, "runs", f"The experiment {request.name}", "Give it fewer seeds, methods or variants."
    )


def check_swept_settings(request: Request) -> None:
    swept = {key for variant in request.variants() for key in variant.point}
    for key in with_dotted_keys(request.overrides):
        if key in swept:
            raise UserError(f"The grid of {request.name} sweeps {key}, so --set cannot fix it. Change the grid.")


def check_method_settings(request: Request) -> None:
    """A setting under `method.` must be that of a chosen method, or the usual run would be shown under its name."""
    experiment, everyone = request.experiment, method_names()
    # --methods may run a part of the file's methods, and the file's settings may be for the rest.
    listed = [*request.methods, *experiment.methods]
    for variant in request.variants():
        methods = variant.methods or listed or everyone
        _require_known(variant.point, methods, f"The grid of {request.name}")
        _require_known(variant.settings, methods, f"The variant '{variant.origin.name}'")
    of_variants = [name for variant in experiment.variants for name in variant.methods]
    of_file = _methods_of_variants(request, experiment.methods or everyone)
    _require_known(experiment.settings, [*listed, *of_variants, *of_file], f"The experiment {request.name}")

    if request.methods:
        chosen = list(request.methods)
    elif request.is_built_in:  # `make all-tables` gives each of them the same settings
        chosen = everyone
    else:
        chosen = of_file
    _require_known(request.overrides, chosen, "The command")


def idle_settings(request: Request) -> list[str]:
    """List the command's settings that none of the methods to be run has."""
    usual = request.methods or request.experiment.methods or usual_method_names()
    known = _method_keys(_methods_of_variants(request, usual))
    return [key for key in with_dotted_keys(request.overrides) if key.startswith("method.") and key not in known]


def _methods_of_variants(request: Request, usual: Sequence[str]) -> list[str]:
    return [name for variant in request.variants() for name in variant.methods or usual]


def _method_keys(methods: Iterable[str]) -> set[str]:
    return {f"method.{key}" for name in set(methods) for key in find_method(name).info.defaults}


def _require_known(settings: Mapping[str, Any], methods: Sequence[str], where: str) -> None:
    known = _method_keys(methods)
    for key in with_dotted_keys(settings):
        if key.startswith("method.") and key not in known:
            raise UserError(f"{where} has a setting that no chosen method has. {unknown('setting', key, known)}")
