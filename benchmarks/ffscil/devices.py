"""The device and precision that a run computes in."""

import ctypes
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ffscil.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # the numbers of two options of glibc's allocator
KEPT_FREE_BYTES = 2**30


@dataclass(frozen=True)
class Compute:
    """The device and the precision of a run."""

    device: torch.device
    dtype: torch.dtype  # of backbone passes; everything else is fp32
    plain: bool = False  # every optimisation of the backbone off: the baseline of `ffscil bench`
    tf32: bool = False
    compiled: bool = False  # whether the ViT's blocks go through torch.compile

    @contextmanager
    def step(self, seed: int) -> Iterator[None]:
        """Run a method's step with new tensors on the device, and with random numbers that follow from `seed` alone."""
        accelerators = [] if self.device.type == "cpu" else [self.device]
        if self.device.type == "cuda":  # here, since the runs of one process may differ in it
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32
        with (
            torch.random.fork_rng(accelerators, device_type=self.device.type if accelerators else "cuda"),
            self.device if accelerators else nullcontext(),
        ):
            if accelerators:
                torch.manual_seed(seed)
            else:  # torch.manual_seed formats a stack trace for each kind of device that is not in use, which is slow
                torch.default_generator.manual_seed(seed)
            yield


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor from the host. On CUDA it goes through pinned memory, so that the host need not wait."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """Take CUDA's deterministic kernels, which are slower. With the usual ones, gradients to an image vary."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _keep_freed_memory() -> None:
    """Let glibc reuse freed tensors. Otherwise it returns each to the system, which must then clear its pages anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_FREE_BYTES)


def choose_compute(device: str, precision: str, tf32: bool = False, compiled: bool = False) -> Compute:
    chosen = _choose_device(device.lower())
    _keep_freed_memory()
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        torch.backends.cudnn.deterministic = True  # resuming must not change figures
    bf16 = precision == "bf16" or (precision == "auto" and has_bf16(chosen))
    dtype = torch.bfloat16 if bf16 else torch.float32
    return Compute(chosen, dtype, tf32=tf32 and chosen.type == "cuda", compiled=compiled)


def precision_name(compute: Compute) -> str:
    return "bf16" if compute.dtype == torch.bfloat16 else "fp32"


def _choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append("mps:0")
    present.append("cpu")
    wanted = {"auto": present[0], "cuda": "cuda:0", "mps": "mps:0"}.get(name, name)
    if wanted not in present:
        raise UserError(
            f"The device '{name}' is not available here. Set device to auto or one of: {', '.join(present)}."
        )
    return torch.device(wanted)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and probe is not None and probe()


def clock(device: torch.device) -> float:
    """Read the time in seconds, once the device has finished its queued work."""
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
