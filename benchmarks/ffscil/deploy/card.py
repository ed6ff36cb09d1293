"""The model card: what a packed model is, where it comes from, and how to use it."""

from ffscil.deploy.model import Model
from ffscil.io.plain_text import markdown_text
from ffscil.registry import find_method


def model_card(model: Model, format_version: int, onnx: bool) -> str:
    label = markdown_text(find_method(model.description.method).info.label)
    sections = {
        "Use": _use(model, onnx),
        "Classes": _classes(model),
        "Training and accuracy": _sentences(_training(model)),
        "Confidence and unknown images": _sentences(_calibration(model)),
        "Preprocessing": _sentences(_preprocessing(model)),
        "Limits": _sentences(LIMITS),
    }
    opening = (
        f"# Image classifier: {label}, {model.shape.class_count - len(model.never_held)} classes\n\n"
        f"This folder is a model packed by ffscil, in format {format_version}. It predicts with no network, cache or "
        "data, wherever it is copied as a whole.\n"
    )
    return opening + "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())


LIMITS = [
    "The figures hold for images like the training images. Check them anew after a change of camera, light or site.",
    "A confidence assumes that the image is of a known class, so an image of another class may get a high one.",
    "The folder holds the backbone's weights, whose own licence applies, and statistics of the training images.",
]


def _sentences(sentences: list[str]) -> str:
    return "\n".join(f"- {markdown_text(sentence)}" for sentence in sentences)


def _use(model: Model, onnx: bool) -> str:
    flags = " --top 3 --unknown" if model.calibration else ""
    plugin = " --plugin FILE.py" if model.description.plugin_source else ""
    commands = [f"ffscil predict THIS_FOLDER IMAGES_OR_FOLDERS{flags}{plugin}"]
    if type(model.method).defines("grow"):
        commands.append(f"ffscil learn THIS_FOLDER NEW_IMAGES --out NEW_FOLDER{plugin}")
    parts = ["```sh\n" + "\n".join(commands) + "\n```"]
    if plugin:
        parts.append("The method is a plug-in, and the folder does not hold its code.")
    if onnx:
        side = model.shape.image_side
        parts += [
            "Without ffscil and torch, `predict_onnx.py` gives the same answers from `model.onnx`:",
            "```sh\npip install onnxruntime pillow numpy tifffile imagecodecs\n"
            f"python THIS_FOLDER/predict_onnx.py IMAGES_OR_FOLDERS{flags}\n```",
            f"The graph takes `pixels`, as uint8 (image, {side}, {side}, 3) in RGB, "
            "and does the network's own resizing and normalisation. It gives `scores`, as (image, class), and for a "
            "calibrated model `likeness`. The entry `ffscil` of its metadata is JSON, with the `classes`, the "
            "`temperature` that divides the scores before their softmax, and the `threshold` of likeness below which "
            "an image is unknown. ONNX Runtime sends telemetry unless `ORT_DISABLE_TELEMETRY=1` is set, as the script "
            "does.",
        ]
    return "\n\n".join(parts)


def _classes(model: Model) -> str:
    rows = ["| Index | Class | Learned |", "|---:|---|---|"]
    for task in model.shape.tasks:
        for label in range(task.start, task.stop):
            if label in model.never_held:
                learned = "never: no client held it, so it is never the answer"
            elif label >= model.description.origin.classes:
                learned = "taught after the run"
            else:
                learned = "in the base task" if task.is_base else f"in task {task.index}"
            rows.append(f"| {label} | {markdown_text(model.shape.class_names[label])} | {learned} |")
    return "\n".join(rows)


def _training(model: Model) -> list[str]:
    description, origin = model.description, model.description.origin
    sentences = [
        f"The method is {description.method}, version {description.method_version}, on "
        f"{model.saved_backbone.blueprint.description}.",
        f"It comes from the run {origin.run}, on the data set {origin.dataset} in the profile {origin.profile}.",
        f"That run had {origin.accuracy:.1f}% of its {origin.test_images:,} test images right, over its "
        f"{origin.classes} classes.",
        *(f"A note on the run: {note.rstrip('.')}." for note in origin.notes),
    ]
    for lesson in description.lessons:
        taught = ", ".join(f"{count} of {name}" for name, count in lesson.images.items())
        sentences.append(f"It was then taught with these images: {taught}.")
    if description.lessons:
        sentences.append("No test has measured it since.")
    return sentences


def _calibration(model: Model) -> list[str]:
    if model.calibration:
        return model.calibration.summary()
    return [f"It has no calibration, so it cannot answer unknown. {model.why_uncalibrated.replace('`', '')}"]


def _preprocessing(model: Model) -> list[str]:
    blueprint, side = model.saved_backbone.blueprint, model.shape.image_side
    depth = "Images of 16 bits span 0 to 65535."
    if model.pixel_range:
        depth = f"In deep and float images, the values {model.pixel_range} become black to white."
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (blueprint.mean, blueprint.std))
    return [
        f"An image is turned upright by its EXIF tag, and converted to RGB, with transparency as white. {depth}",
        f"Its centre square is resized to {side} px with Pillow's bicubic filter, so its other parts are not seen.",
        f"The model resizes that to {blueprint.size} px, scales it to the range 0 to 1, subtracts the means {mean}, "
        f"and divides by {std}.",
    ]
