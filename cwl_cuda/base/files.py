"""Reading the files that users name, and writing the ones that they keep."""

import contextlib
import fcntl
import os
import secrets
import shutil
from pathlib import Path

import platformdirs

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.values import MIB

MAX_BYTES = 2 * MIB


def read_text(path: str, what: str, limit: int = MAX_BYTES) -> str:
    """Return the text of a file; `what` names its kind in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise CwlCudaError(
            f"{path}: cannot read the {what}: {error.strerror}. Check the path."
        ) from error
    return decode(data, path, what, limit)


def decode(data: bytes, source: str, what: str, limit: int = MAX_BYTES) -> str:
    """Return UTF-8, with or without a BOM, as text with plain line endings."""
    if len(data) > limit:
        raise CwlCudaError(
            f"{source}: the {what} is larger than the limit of {limit // MIB} MiB. "
            "Check that it is the right file."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CwlCudaError(
            f"{source}:{line}: the {what} is not UTF-8. Save it as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: str, what: str) -> None:
    """Raise an error early if the path cannot be written."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not (_is_stream(path) or os.access(folder, os.W_OK | os.X_OK)):
        raise CwlCudaError(
            f"{path}: cannot write the {what} there. Name a file in a folder that you can write to."
        )


def write_atomically(path: str, text: str, mode: int = 0o666) -> None:
    """Write a file so that a reader sees the old one or the whole new one."""
    stream = _is_stream(path)
    target = os.path.realpath(path)
    draft = path if stream else f"{target}.{secrets.token_hex(4)}.part"
    try:
        with open(
            draft, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(text)
        if not stream:
            os.replace(draft, target)
    except OSError as error:
        if not stream:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        raise CwlCudaError(f"{path}: cannot write the file: {error.strerror}.") from error


def _is_stream(path: str) -> bool:
    """Return True for a pipe or a device, such as /dev/stdout, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def remove_tree(root: str) -> None:
    """Remove a folder that a step has worked in, as far as that can be done."""
    shutil.rmtree(root, ignore_errors=True)
    if os.path.exists(root):  # a tool has made a folder read-only
        for folder, children, _ in os.walk(root):
            for path in (os.path.join(folder, child) for child in children):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(root, ignore_errors=True)


def size_of_folder(folder: str) -> int:
    """Return the bytes in a folder's files. Links are not followed."""
    size = 0
    for parent, _, names in os.walk(folder):
        with contextlib.suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size


def user_state() -> str:
    """Return the folder in which the user's runs store their state."""
    return platformdirs.user_state_dir("cwl-cuda")


def make_folder(path: str) -> None:
    """Make a folder and its parents. Inside `user_state()`, other users cannot read it."""
    if Path(path).is_relative_to(state := user_state()):
        os.makedirs(state, 0o700, exist_ok=True)
    os.makedirs(path, exist_ok=True)


def check_version(found: int, known: int, where: str, what: str) -> None:
    """Refuse a stored file that a later release wrote."""
    if found > known:
        raise CwlCudaError(
            f"{where}: this {what} has version {found}, and this cwl-cuda reads up to "
            f"version {known}. Upgrade cwl-cuda."
        )


def try_lock(fd: int, kind: int) -> bool:
    """Try to take a lock without waiting. Return True on success."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
