"""`ffscil learn`. The paths are checked before torch is imported."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from ffscil.cli.starting import import_networks
from ffscil.deploy.calibration import is_private
from ffscil.deploy.lessons import find_lesson, read_pixels, with_known_spellings
from ffscil.deploy.opening import is_packed, load_model
from ffscil.errors import UserError
from ffscil.io.console import counted, say
from ffscil.settings import DataSettings, validated

if TYPE_CHECKING:
    from ffscil.deploy.learning import Progress


def learn(args: Namespace) -> None:
    is_packed(args.model)
    if args.out.resolve().is_relative_to(args.model.resolve()):
        raise UserError(f"--out must lie outside {args.model}, which `learn` leaves as it is. Name a new folder.")
    encoding = validated(DataSettings, {"encoding": args.encoding}, "data.").encoding
    paths = find_lesson(args.images, args.name, encoding)
    import_networks()
    from ffscil.deploy import learning
    from ffscil.deploy.pack import require_free, write_pack

    require_free(args.out)
    model = load_model(args.model, device=args.device)
    paths = with_known_spellings(paths, model.shape.class_names)
    learning.require_teachable(model, list(paths))
    pixels = read_pixels(paths, model.shape.image_side, model.pixel_range, args.skip_unreadable)
    taught, progress = learning.learn(model, pixels)
    write_pack(taught, args.out)

    for one in progress:
        say(_in_words(one))
    if taught.calibration is None:
        say(f"The model has no calibration, which `predict --unknown` needs. {taught.why_uncalibrated}")
    if is_private(taught.description.settings):
        say(f"Warning: the run was private. {learning.NOT_PRIVATE}")
    if (args.model / "model.onnx").exists():
        say("The new folder has no form for ONNX Runtime. `ffscil pack --onnx` makes one from it.")
    print(args.out)


def _in_words(progress: Progress) -> str:
    name, answers = progress.name, progress.answers
    images = counted(progress.images, "image")
    learned = f"Learned the new class '{name}' from {images}." if progress.is_new else f"Added {images} to '{name}'."
    if not answers:
        return learned
    check = "Left out in turn" if progress.is_new else "Before that"
    sentences = [learned, f"{check}, {answers[name]} of {answers.total()} were recognised."]
    if mistakes := [other for other, _ in answers.most_common() if other != name]:
        sentences.append(f"The commonest mistake was '{mistakes[0]}'.")
    return " ".join(sentences)
