"""The commands that made the fixtures of commit 9113dcd, and that the tests repeat in a copy of them."""

import json
import shutil
import socket
import threading
import zipfile
from concurrent.futures import Future
from pathlib import Path

EARLIER = Path(__file__).parent / "stored"
WEIGHTS = {"backbone.weights": "vit.safetensors", "backbone.cnn_weights": "cnn.safetensors"}
ON_FOLDER = ["--profile", "demo", "--dataset", "folder", "--data", "images"]
PATIENCE = 120  # seconds; only a failure takes so long
MET = {}  # for probe.py, which ffscil loads as a module of its own


def bring_inputs(folder):
    """Copies the images, weights and outputs that the fixtures share with those of commit ce1fe4e."""
    with zipfile.ZipFile(EARLIER / "images.zip") as archive:
        archive.extractall(folder)
    for name in [*WEIGHTS.values(), "outputs.toml"]:
        shutil.copy(EARLIER / name, folder)


def flags(settings):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def serve(address, results, settings):
    run = ["--method", "uopp", "--profile", "demo", "--results", results, *flags(settings)]
    return ["serve", "--address", address, "--sites", "north", "--deadline", "30", *run]


def site(address, state):
    own = flags(WEIGHTS | {"device": "cpu"})
    return ["site", "--server", address, "--name", "north", "--data", "images", "--state", state, *own]


def in_thread(function, *arguments):
    """Starts the function in a thread that cannot keep the process alive, and gives its future result."""
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
