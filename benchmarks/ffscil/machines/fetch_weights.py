"""Gathering a run's weights and tokenizers. Each is loaded as a run would load it, so a damaged file shows here."""

from pathlib import Path

from ffscil.backbones import hub
from ffscil.backbones.configs import CONFIG, PREPROCESSOR
from ffscil.backbones.loading import CPU, forget_backbones, load_backbone
from ffscil.backbones.sources import PRETRAINED
from ffscil.backbones.text import embed_texts
from ffscil.errors import UserError
from ffscil.local_paths import INDEX_LISTS, is_local_path
from ffscil.machines.copying import copy_files
from ffscil.plan import RunPlan
from ffscil.settings import BackboneSettings
from ffscil.writing import write_atomic

NO_ENCODER = ("random", "none")
OWN_FILES_DIR = "own"
CONFIGS = (CONFIG, PREPROCESSOR)


def fetch_backbone(kind: str, settings: BackboneSettings, image_side: int, to: Path) -> list[Path]:
    """The folders that it fills."""
    forget_backbones()
    with hub.recorded_files() as files:
        load_backbone(kind, settings, image_side, CPU)
    name, weights = (settings.name, settings.weights) if kind == "vit" else (settings.cnn, settings.cnn_weights)
    if weights == PRETRAINED and not files and not is_local_path(name):
        raise UserError(
            f"timm keeps the weights of '{name}' in a way of its own, so they cannot be gathered. Download their "
            "file, and name it in backbone.weights or backbone.cnn_weights."
        )
    for (repository, file), path in files.items():
        folder = hub.fetched_folder(repository, to)
        copy_files({file: path}, folder)
        if file == CONFIG and hub.is_known_to_lack(repository, PREPROCESSOR):
            write_atomic(folder / PREPROCESSOR, "{}")  # so that a node with no network knows that nothing is missing
    return [hub.fetched_folder(repository, to) for repository, _ in files]


def fetch_text_encoders(plan: RunPlan, to: Path) -> list[Path]:
    """Copy each text encoder that the method's settings name, after checking that it loads."""
    folders = []
    for key in plan.method.text_encoders:
        encoder = plan.method_settings[key]
        if encoder not in NO_ENCODER:
            embed_texts(encoder, ["A photo."], f"method.{key}")
            if not is_local_path(encoder):
                folders.append(_copy_repository(encoder, to))
    return folders


def _copy_repository(repository: str, to: Path) -> Path:
    """All that transformers has downloaded of it: which files it needs varies with the model."""
    config, folder = hub.get_file(repository, "config.json"), hub.fetched_folder(repository, to)
    others = {path.name: path for path in config.parent.iterdir() if path.is_file() and path != config}
    copy_files(others | {config.name: config}, folder)  # last, since it marks the folder as whole
    return folder


def fetch_own_files(plan: RunPlan, to: Path) -> dict[str, Path]:
    """Copies the files that settings name, and gives each setting's new value. Names stay, as identities hold them."""
    moved = {}
    for key, value in plan.flat.items():
        if not (is_local_path(value) or (key == INDEX_LISTS and value)):
            continue
        source, folder = Path(value).expanduser(), to / OWN_FILES_DIR / key
        moved[key] = folder / source.resolve().name
        if source.is_file():
            configs = {name: source.with_name(name) for name in CONFIGS if source.with_name(name).is_file()}
            copy_files({moved[key].name: source} | configs, folder)
            continue
        # The lists' setting may name a parent, which holds images too.
        paths = [*source.rglob("*.txt"), *source.rglob("*.csv")] if key == INDEX_LISTS else list(source.iterdir())
        copy_files({str(path.relative_to(source)): path for path in paths if path.is_file()}, moved[key])
    return moved
