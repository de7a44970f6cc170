"""What is in a job's files and folders, as digests for its key.

A file counts by its checksum. A small folder counts by its files' names and checksums. A large
folder, such as a database, counts by its real path and its files' names, sizes and times. It is
listed once in a run, and never read.
"""

import hashlib
import itertools
import os
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cwl_cuda.base.values import MIB
from cwl_cuda.runner.results.checksums import Checksums, StoppedError, stamp_of

_SMALL_BYTES = 1024 * MIB
_SMALL_FILES = 10_000
_MOST_ENTRIES = 2_000_000  # in any folder. A link to `/` must not keep a run listing for hours.


class UncacheableError(Exception):
    """No key can stand for one of a job's inputs. The message says why."""


@dataclass(frozen=True)
class Content:
    """What was in a file or a folder at one moment."""

    digest: str
    is_large: bool = False
    # These digests of file times, and of numbers of hard links, are not part of the key.
    written: str = ""
    touched: str = ""
    links: str = ""

    def is_unchanged_since(self, earlier: "Content") -> bool:
        """Tell whether nothing has changed, not even for a while. A new hard link is no change."""
        only_linked = self.links != earlier.links
        same = (self.digest, self.written) == (earlier.digest, earlier.written)
        return same and (self.touched == earlier.touched or only_linked)


class _Entry(NamedTuple):
    name: str  # relative to the listed folder
    path: str  # the real path
    kind: str
    status: os.stat_result | None = None  # given for a file, and for a folder that is closed to us


class Contents:
    """Reads the inputs of one run. Any thread may call it."""

    def __init__(self, checksums: Checksums, is_result: Callable[[str], bool]) -> None:
        self.checksums = checksums
        self._is_result = is_result  # a folder in the cache has all its checksums already
        self._large: dict[str, Content] = {}
        self._listing: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, path: str) -> Content:
        """Return what is in a file or a folder now."""
        path = os.path.realpath(path)
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return self._by_checksums([_Entry("", path, "file", status)])
        if not stat.S_ISDIR(status.st_mode):
            raise UncacheableError(f"{path} is a pipe or a device, which can be read only once")
        with self._listing[path]:
            if path in self._large:
                return self._large[path]
            entries, first, is_small = self._walk(path), [], True
            size = files = 0
            for entry in entries:
                first.append(entry)
                size += entry.status.st_size if entry.status else 0
                files += entry.kind != "folder"
                if (size > _SMALL_BYTES or files > _SMALL_FILES) and not self._is_result(path):
                    is_small = False
                    break
            if not is_small:
                self._large[path] = _by_times(path, itertools.chain(first, entries))
                return self._large[path]
        return self._by_checksums(first)

    def forget_listings(self) -> None:
        """List large folders again, because a step has changed its inputs in place."""
        self._large.clear()

    def _by_checksums(self, entries: list[_Entry]) -> Content:
        statuses = [entry.status for entry in entries if entry.status]
        return Content(
            digest=_digest((entry.name, self._checksum(entry)) for entry in entries),
            written=_digest((status.st_ino, status.st_mtime_ns) for status in statuses),
            # Delivery makes and removes hard links to results, which changes their ctimes.
            touched=_digest(
                e.status.st_ctime_ns for e in entries if e.status and not self._is_result(e.path)
            ),
            links=_digest(status.st_nlink for status in statuses),
        )

    def _checksum(self, entry: _Entry) -> str:
        if entry.status is None:
            return entry.kind
        try:
            return self.checksums.of(entry.path)
        except PermissionError:  # a container that runs as root may still read it
            return stamp_of(entry.path, entry.status)

    def _walk(self, root: str) -> Iterator[_Entry]:
        """Yield what is in a folder, in a fixed order. Links are followed, to each folder once."""
        names = {root: ""}  # of the folders that have been entered, by their real paths
        pending, count = [root], 0
        while pending:
            folder = pending.pop()
            for entry in _list(folder, names[folder]):
                if (count := count + 1) > _MOST_ENTRIES:
                    raise UncacheableError(f"{root} holds more than {_MOST_ENTRIES:,} files")
                if self.checksums.is_stopping():
                    raise StoppedError
                if entry.kind == "folder" and entry.path in names:
                    yield entry._replace(kind=f"the same as /{names[entry.path]}")
                    continue
                if entry.kind == "folder":
                    names[entry.path] = f"{entry.name}/"
                    pending.append(entry.path)
                yield entry


def _list(folder: str, prefix: str) -> Iterator[_Entry]:
    try:
        names = sorted(os.listdir(folder))
    except PermissionError:
        if os.access(folder, os.X_OK):
            raise UncacheableError(f"{folder} can be entered, but not listed") from None
        yield _Entry(prefix, folder, "closed", os.stat(folder))  # such as lost+found
        return
    for name in names:
        path = os.path.join(folder, name)
        try:
            if stat.S_ISLNK((status := os.lstat(path)).st_mode):
                path, status = os.path.realpath(path), os.stat(path)
        except OSError:
            yield _Entry(prefix + name, path, "broken link")
            continue
        if stat.S_ISREG(status.st_mode):
            yield _Entry(prefix + name, path, "file", status)
        else:
            yield _Entry(prefix + name, path, "folder" if stat.S_ISDIR(status.st_mode) else "other")


def _by_times(root: str, entries: Iterable[_Entry]) -> Content:
    """Describe a large folder.

    A ctime never goes back. So if the folder changes during the run, no later run has this digest.
    """
    facts = (
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status else (name, kind)
        for name, _, kind, status in entries
    )
    return Content(_digest(itertools.chain([root], facts)), is_large=True)


def _digest(facts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(f"{fact!a}\n".encode())
    return digest.hexdigest()[:32]
