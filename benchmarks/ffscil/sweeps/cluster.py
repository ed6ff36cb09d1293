"""Reaching Ray, and what a run asks of it."""

import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ffscil.errors import UserError
from ffscil.sweeps.hardware import slurm_allocation

LOCAL = "local"
# Despite its name, on every system this keeps Ray to the loopback interface. Ray reads it when it is imported.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OBJECT_STORE_SHARE = 0.2  # of a Slurm job's memory; checkpoints travel through the store


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: float | None  # None: one, if the cluster has any
    gigabytes: float

    def request(self, nodes: list[Mapping[str, float]], wants_gpu: bool) -> dict[str, float]:
        """Give the options for a Ray task. A request that no node can meet is refused, or it would wait for ever."""
        gpus = float(wants_gpu and any(node.get("GPU") for node in nodes)) if self.gpus is None else self.gpus
        if gpus > 1 and gpus % 1:
            raise UserError(f"--gpus is {gpus:g}. Above 1 it must be a whole number.")
        needs = {"CPU": self.cpus, "GPU": gpus, "memory": int(self.gigabytes * 1e9)}
        if not any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            offers = {
                f"{n.get('CPU', 0):g} CPUs, {n.get('GPU', 0):g} GPUs, {n.get('memory', 0) / 1e9:.1f} GB" for n in nodes
            }
            raise UserError(
                f"A run asks for {self.cpus} CPUs, {gpus:g} GPUs and {self.gigabytes:g} GB, which no node has "
                f"({'; '.join(sorted(offers))}). Lower --cpus, --gpus or --memory, or add a node."
            )
        return {"num_cpus": self.cpus, "num_gpus": gpus, "memory": needs["memory"]}


@contextmanager
def environment_with(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def private_head(home: Path) -> dict[str, str]:
    """Set the environment of a head node that stays on loopback, reports nothing, and has a token of its own.

    Even with usage reporting off, a head asks the clouds' metadata services where it runs, unless its home folder has
    a cluster configuration.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return (
        LOOPBACK_ONLY
        | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        | {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    )


def local_limits() -> dict[str, int]:
    """Give the options of `ray.init` that keep a local cluster within its Slurm job, if there is one."""
    allocation, options = slurm_allocation(), {}
    if allocation.cpus:
        options["num_cpus"] = allocation.cpus
    if allocation.memory_bytes:
        options["object_store_memory"] = int(allocation.memory_bytes * OBJECT_STORE_SHARE)
        options["_memory"] = allocation.memory_bytes - options["object_store_memory"]
    return options


def check_address(address: str) -> None:
    """Refuse an address that does not answer, which Ray itself would retry for many minutes."""
    if find_spec("ray") is None:
        raise UserError("--ray needs Ray. In the checkout, run: pip install '.[ray]'")
    if address in (LOCAL, "auto"):
        return
    parts, port = urlsplit(address if "://" in address else f"//{address}"), None
    with suppress(ValueError):
        port = parts.port
    if not (parts.hostname and port):
        raise UserError(f"'{address}' is not the address of a Ray cluster. Give --ray HOST:PORT, auto or local.")
    try:
        socket.create_connection((parts.hostname, port), timeout=10).close()
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`.") from error


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Give the `ray` module, joined to a cluster. A local one is started here, and ends with the sweep."""
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        environment = {"RAY_USAGE_STATS_ENABLED": "0"}
        if address == LOCAL:
            environment = private_head(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ffscil-ray-"))))
            options = {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
            options |= local_limits()
        with environment_with(environment):
            import ray

            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level="ERROR", log_to_driver=False, **options)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise UserError(f"Cannot join Ray at {address}: {error}") from error
        yield ray
