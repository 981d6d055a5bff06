"""Regions of system shared memory, named so that their owner can be found."""

import contextlib
import hashlib
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_FOLDER = Path("/dev/shm")
_RESERVED_BYTES = 256 * 2**20
_RESERVED_COPIES = 4

_disowned: set[str] = set()


class Region:
    """A file that only its owner can open, mapped into this process."""

    def __init__(self, size: int) -> None:
        self.name = f"{_prefix()}{os.getpid()}_{secrets.token_hex(8)}"
        self.size = size
        descriptor = os.open(_FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Reserved now: a full /dev/shm would otherwise kill the process at a later write.
            os.posix_fallocate(descriptor, 0, size)
            self.memory = memoryview(mmap.mmap(descriptor, size))
        except BaseException:
            self.unlink()
            raise
        finally:
            os.close(descriptor)

    def unlink(self) -> None:
        """Once the server has it open, the file is not needed, and a crash must not leave it."""
        (_FOLDER / self.name).unlink(missing_ok=True)


def has_room_for(size: int) -> bool:
    """Whether a region would leave enough to the server, whose Python models copy tensors there."""
    total, _, free = shutil.disk_usage(_FOLDER)
    return free - size >= max(_RESERVED_COPIES * size, min(total // 2, _RESERVED_BYTES))


def disown(names: Iterable[str]) -> None:
    """Note the regions that a client could not unregister as it closed."""
    _disowned.update(names)


def is_orphan(name: str) -> bool:
    """Whether a region belongs to a client of this machine that is closed or no longer runs."""
    if name in _disowned:
        return True
    match = re.fullmatch(rf"{_prefix()}([0-9]+)_[0-9a-f]+", name)
    if match is None:
        return False
    try:
        os.kill(int(match[1]), 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def remove_orphan_files() -> None:
    """Clear what clients left that were killed between making a region and registering it."""
    for path in _FOLDER.glob(f"{_prefix()}*"):
        if is_orphan(path.name):
            with contextlib.suppress(OSError):
                path.unlink()


@cache
def _prefix() -> str:
    """Process ids mean something only within one boot and one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"fastnn_{hashlib.sha256(f'{boot}{namespace}'.encode()).hexdigest()[:10]}_"
