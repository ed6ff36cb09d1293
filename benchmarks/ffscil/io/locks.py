"""Locks between processes, which may be on different machines.

The system's own lock ends with its process. Where a file system has none, a lease takes its place: a file that its
holder keeps touching, and that another process takes over once it has lain untouched for a while.
"""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout, lock_descriptor

from ffscil.errors import UserError
from ffscil.io.console import say

# Lustre without `-o flock` gives the first, NFS without its lock service the second, and other mounts the rest.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)  # 524: Linux's ENOTSUPP
LEASE_SECONDS = 20.0  # all processes that share a folder must agree on it

_held_leases: list[SoftFileLease] = []


def has_system_locks(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
        try:
            lock_descriptor(probe.fileno(), blocking=False)
        except OSError as error:
            if error.errno in NO_LOCKS:
                return False
            raise
    return True


@contextmanager
def file_lock(path: Path, when_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the lock and hold it. `when_busy` is called before any waiting, and may raise to give up."""
    with ExitStack() as stack:
        try:
            lock = _acquired(path, when_busy)
        except OSError as error:
            raise UserError(
                f"Cannot take the lock {path}: {error}. Check the folder's permissions and free space, or use a folder "
                "on another file system."
            ) from error
        stack.callback(lock.release)
        if isinstance(lock, SoftFileLease):
            _held_leases.append(lock)
            stack.callback(_held_leases.remove, lock)
        yield


def require_own_leases() -> None:
    """Call it before changing what a lock guards: a process that was suspended may have lost its lease meanwhile."""
    for lease in _held_leases:
        if not lease.is_lock_held_by_us:
            raise UserError(
                f"This process has lost the lock {lease.lock_file}, which was deleted, or taken over while the process "
                "stood still. It stops, so as not to disturb another. Repeat the command to resume."
            )


def _acquired(path: Path, when_busy: Callable[[], None]) -> BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock: BaseFileLock
    if has_system_locks(path.parent):
        lock = FileLock(path)
    else:  # under another name, since the file of a system lock stays after its use, and would count as held
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 5)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        when_busy()
        if isinstance(lock, SoftFileLease):
            holder = owner.hostname if (owner := lock.owner) else "some machine"
            say(
                f"This file system has no locks, and a process on {holder} left {lock.lock_file}. If that process has "
                f"ended, the lock is stale, and this one takes it over in {LEASE_SECONDS:g} seconds."
            )
        lock.acquire(poll_interval=0.2)
    return lock
