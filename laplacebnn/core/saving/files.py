"""Replacing a file only once its successor is whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path, whose file takes the place of `path` if the block ends without an error.

    The temporary file is in a hidden folder beside `path`, which also catches any temporary files of the writer's own.
    Only a process that is killed leaves the folder behind. A link is followed, and an earlier file's mode is kept.
    """
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder. Give the name of a file", str(given))
    if given.exists() and not given.is_file():
        raise ValueError(f"{given} is a pipe, a socket or a device. Save to a regular file, and copy that to it.")
    target = given.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent, ignore_cleanup_errors=True) as folder:
        temporary = Path(folder, "file")
        temporary.touch()  # shows the mode that the umask gives a new file
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, target)
