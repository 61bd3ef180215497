"""Replacing a file only once its successor is whole, and clearing away what a killed writer left."""

import errno
import os
import platform
import re
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

#: Where no lock can tell, a partial file that has not changed for this long has lost its writer.
ABANDONED_SECONDS = 24 * 3600

_PARTIAL_NAME = re.compile(r"\.(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]{32}\.partial")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path, whose file takes the place of `path` if the block ends without an error.

    It is in a hidden folder beside `path`, which also catches any temporary files of the writer's own.
    """
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder. Give the name of a file", str(given))
    if given.exists() and not given.is_file():
        raise ValueError(f"{given} is a pipe, a socket or a device. Save to a regular file, and copy that to it.")
    target = given.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    _remove_abandoned(target.parent)
    folder = target.with_name(f".{_host()}-{uuid.uuid4().hex}.partial")
    temporary = folder / "file"
    try:
        folder.mkdir()
        with _locked(folder):
            temporary.touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
            os.replace(temporary, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _host() -> str:
    """Return a tag for this machine. On a shared disk, another machine's locks may not be visible."""
    return f"{zlib.crc32(platform.node().encode()):08x}"


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try to lock a folder, and yield whether that succeeded. The system frees the lock of a process that dies."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        has_lock = False
        with suppress(OSError):  # It is held already, or this file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_lock = True
        yield has_lock
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    """Remove the partial files in `parent` whose writers have died."""
    for path in parent.glob(".*.partial"):
        name = _PARTIAL_NAME.fullmatch(path.name)
        if name is None:
            continue
        with suppress(OSError):  # It is another user's, or has just gone.
            is_old = time.time() - path.stat().st_mtime > ABANDONED_SECONDS
            if is_old and path.is_file():  # as earlier releases wrote
                path.unlink()
            elif is_old:
                shutil.rmtree(path)
            # A writer locks its folder before it puts anything there.
            elif name["host"] == _host() and any(path.iterdir()):
                with _locked(path) as has_lock:
                    if has_lock:
                        shutil.rmtree(path)
