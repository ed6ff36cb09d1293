"""`make sites-demo`: a real server and three real sites on loopback, set beside their simulation."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from ffscil.errors import RunFailed
from ffscil.plan import describe, plan_run
from ffscil.runs.record import Record, read_record
from ffscil.sites.keys import make_server_keys, make_site_key

TRAINED, TRAINING_FREE = "uopp", "fed-ncm"
# The digits that each site holds. None has them all, and only east has the 9.
SITES = {"east": "01345679", "north": "0123458", "west": "0234678"}
KILLED = "west"
TRAIN_IMAGES, TEST_IMAGES = 10, 6  # of each digit at each site
SETTINGS = {
    "data.image_side": 32,
    "split.base_classes": 6,
    "split.ways": 2,
    "federation.base_rounds": 3,
    "evaluation.curve_batch_sizes": [1, 128],
    "device": "cpu",
}
SMALL_SETTINGS = {"backbone.name": "test_vit", "backbone.weights": "random", "backbone.size": 32, "precision": "fp32"}
SMALL_METHOD_SETTINGS = {"method.gradnet_width": 8, "method.ode_steps": 1, "method.key_steps": 5}
MOST_SECONDS = 1200  # for any one thing that is waited for
SHOWN_LINES = 20
# Nothing is ever written to the child's input, so the read returns when the system closes the parent's end.
CHILD = """
import os, sys, threading
from ffscil.cli.main import main

def end_with_parent():
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)

threading.Thread(target=end_with_parent, daemon=True).start()
sys.exit(main(sys.argv[1:]))
"""


class Process:
    """An `ffscil` command as a child process that never outlives its parent, even a killed one."""

    def __init__(self, title: str, words: list[str], log: Path) -> None:
        self.title, self.log = title, log
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", CHILD, *words], stdin=subprocess.PIPE, stdout=output, stderr=output
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._child.kill()
        self._child.communicate()

    @property
    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def wait_for(self, text: str, *others: "Process") -> None:
        """Wait until it has printed `text`. Fail if this process or one of the `others` ends first."""
        give_up_at = time.monotonic() + MOST_SECONDS
        while not any(text in line for line in self.lines):
            self._pause(give_up_at, (self, *others))

    def result(self, *others: "Process") -> Path:
        """Wait for its end, and return the directory that it printed last."""
        give_up_at = time.monotonic() + MOST_SECONDS
        while self._child.poll() is None:
            self._pause(give_up_at, others)
        if self._child.returncode:
            raise self._failure("has failed")
        return Path(self.lines[-1])

    def _pause(self, give_up_at: float, needed: tuple["Process", ...]) -> None:
        for process in needed:
            if process._child.poll() is not None:
                raise process._failure("has ended early")
        if time.monotonic() > give_up_at:
            raise self._failure(f"has taken over {MOST_SECONDS} seconds")
        time.sleep(0.02)

    def _failure(self, what: str) -> RunFailed:
        return RunFailed("\n  ".join([f"The process '{self.title}' {what}. It said:", *self.lines[-SHOWN_LINES:]]))


def write_digits(folder: Path) -> None:
    from ffscil.images.dataset import load_dataset

    digits = load_dataset("digits", None)
    for number, (site, held) in enumerate(SITES.items()):
        for split, part, count in (("train", digits.train, TRAIN_IMAGES), ("test", digits.test, TEST_IMAGES)):
            for digit in held:
                rows = np.flatnonzero(part.labels == int(digit))[number * count : (number + 1) * count]
                (folder / site / split / digit).mkdir(parents=True)
                for index, pixels in enumerate(part.images.read(rows)):
                    Image.fromarray(pixels).save(folder / site / split / digit / f"{index}.png")


def differences(real: Record, simulated: Record) -> list[str]:
    """Name the parts of two records that are not exactly equal, leaving out times and memory."""
    parts = ("shape", "sessions", "exchanges", "holdings", "never_held", "notes")
    return [part for part in parts if getattr(real, part) != getattr(simulated, part)]


class Demo:
    def __init__(self, folder: Path, small: bool, stack: ExitStack) -> None:
        self.folder, self.small, self.stack = folder, small, stack
        self.data, self.keys = folder / "images", folder / "keys"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"

    def settings(self, method: str) -> dict[str, object]:
        if not self.small:
            return dict(SETTINGS)
        return SETTINGS | SMALL_SETTINGS | (SMALL_METHOD_SETTINGS if method == TRAINED else {})

    def start(self, title: str, *words: object) -> Process:
        log = self.folder / f"{title}-{time.monotonic_ns()}.log"
        return self.stack.enter_context(Process(title, [str(word) for word in words], log))

    def start_site(self, name: str) -> Process:
        place = ("--data", self.data / name, "--state", self.folder / "state" / name, "--set", "device=cpu")
        return self.start(name, "site", "--name", name, "--server", self.address, "--keys", self.keys, "--stay", *place)

    def start_server(self, method: str) -> Process:
        run = ["--method", method, "--profile", "demo", "--results", self.folder / "real"]
        for key, value in self.settings(method).items():
            run += ["--set", describe({key: value})]
        return self.start("server", "serve", "--address", self.address, "--keys", self.keys, *run)

    def run(self) -> bool:
        """Run both methods, and return whether each equals its simulation."""
        write_digits(self.data)
        make_server_keys(self.keys, ["127.0.0.1"])
        for name in SITES:
            make_site_key(self.keys, name)
        print(f"Starting a server on {self.address} and the sites {', '.join(SITES)}, with TLS and keys.")
        server = self.start_server(TRAINED)
        sites = {name: self.start_site(name) for name in SITES}

        sites[KILLED].wait_for("Task 1, round 1", server, *sites.values())
        sites[KILLED].kill()
        print(f"Killed the site {KILLED} in task 1 of {TRAINED}, and starting it again.")
        sites[KILLED] = self.start_site(KILLED)
        server.wait_for(f"Site {KILLED} has joined again", *sites.values())
        print(f"The site {KILLED} is back before its deadline.")
        agreed = [self.compare(TRAINED, server.result(*sites.values()))]
        agreed.append(self.compare(TRAINING_FREE, self.start_server(TRAINING_FREE).result(*sites.values())))
        return all(agreed)

    def compare(self, method: str, run_dir: Path) -> bool:
        import torch

        from ffscil.federation.checkpoint import Checkpoint
        from ffscil.runs.runner import prepare
        from ffscil.tensors import digest

        torch.set_num_threads(1)  # as the sites have, since sums round differently with more
        plan = plan_run(method, "demo", "sites", self.settings(method))
        with open(self.folder / "simulation.log", "a") as log, redirect_stderr(log):
            simulated_dir = prepare(plan, self.data, self.folder / "simulated").execute()
        real, simulated = read_record(run_dir), read_record(simulated_dir)
        print(f"\n{real.label} on {real.backbone}: accuracy in each session (%), and bytes uploaded")
        for title, record in (("real sites", real), ("simulation", simulated)):
            figures = " ".join(f"{figure:6.2f}" for figure in record.row("strict"))
            print(f"  {title}  {figures}  {sum(exchange.bytes_up for exchange in record.exchanges):>12,}")
        differing = differences(real, simulated)
        cpu = torch.device("cpu")
        if len({digest(Checkpoint(path / "checkpoint", cpu).state()) for path in (run_dir, simulated_dir)}) > 1:
            differing.append("the final model")
        if differing:
            print(f"  They DIFFER in: {', '.join(differing)}.")
        else:
            print("  They are equal: every count, loss and byte count, and every bit of the final model.")
        return not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="with a tiny random backbone, and no download")
    small = parser.parse_args().small
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder is removed then too
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["FFSCIL_FEATURE_CACHE_MB"] = "0"  # or the simulation would read the features that the sites computed
    try:
        with tempfile.TemporaryDirectory(prefix="ffscil-sites-") as folder, ExitStack() as stack:
            agreed = Demo(Path(folder), small, stack).run()
    except RunFailed as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print("\nStopped the server and the sites.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
