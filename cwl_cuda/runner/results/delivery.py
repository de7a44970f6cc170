"""Putting outputs into --outdir.

Each output is first made whole under a hidden name, and then renamed. Its source is never removed,
so an interruption loses nothing. What cwltool would move is hard-linked here, where the file
system allows that.
"""

import contextlib
import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from cwl_cuda.backends.stop import signals_deferred
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import logger, plural
from cwl_cuda.runner.cwl.objects import (
    FileObject,
    container_of,
    is_literal,
    literal_checksum,
    local_path,
    location_of,
)
from cwl_cuda.runner.results.checksums import Checksums
from cwl_cuda.runner.results.manifest import walk
from cwl_cuda.runner.results.names import Named, Namer
from cwl_cuda.runner.results.notes import short_digest

_DRAFT = ".cwl-cuda-{}.part"


class Delivery:
    """Delivers one run's outputs, and rewrites their File and Directory objects to match."""

    def __init__(
        self,
        outdir: str,
        checksums: Checksums,
        *,
        move: bool,
        link: bool,
        is_temporary: Callable[[str], bool],
        is_cached: Callable[[str], bool],
        add_checksums: bool,
    ) -> None:
        self.sources: set[str] = set()  # the real paths of what has been delivered
        self.moved: set[str] = set()  # the files among them that cwltool would have moved
        self._outdir = outdir
        self._checksums = checksums
        self._move = move
        self._link = link  # whether to make hard links to the cache's files
        self._is_temporary = is_temporary
        self._is_cached = is_cached
        self._add_checksums = add_checksums
        self._has_described = False
        self._drafts: set[str] = set()
        self._copied: list[tuple[str, str]] = []  # checksums and copies, in the current draft
        self._linked: dict[str, tuple[str, tuple[int, int]]] = {}  # checksums, sizes and mtimes

    def fingerprint(self, named: list[Named]) -> str:
        """Return a digest of the outputs' names and contents."""
        facts = [(each.name, self._contents(each.item)) for each in self._described(named)]
        return short_digest(repr(sorted(facts)))

    def put(self, named: list[Named]) -> None:
        """Put every output under its name."""
        new = [each for each in self._described(named) if each.is_new]
        try:
            # An input that lies in --outdir is copied before anything there is replaced.
            early = {each.name: self._prepare(each) for each in new if self._lies_in_outdir(each)}
            for each in new:
                if prepared := early[each.name] if each.name in early else self._prepare(each):
                    self._commit(*prepared, os.path.join(self._outdir, each.name))
        finally:
            with signals_deferred():
                for draft in self._drafts:
                    _remove(draft)

    def relocate(self, named: list[Named], outdir: str) -> None:
        """Point the outputs' objects to the folder in which they now are."""
        for each in self._described(named):
            _relocate(each.item, os.path.join(outdir, each.name))
        # A new link changes a file's ctime. It need not be read again for that.
        for source, (checksum, written) in self._linked.items():
            with contextlib.suppress(OSError):
                if _written(source) == written:
                    self._checksums.remember_copy(source, checksum)

    def _described(self, named: list[Named]) -> list[Named]:
        """Return the outputs that can be delivered, with their listings and checksums."""
        named = [each for each in named if is_literal(each.item) or local_path(each.item)]
        if not self._has_described:
            self._has_described = True
            for each in named:
                self._describe(each.item)
        return named

    def _contents(self, item: FileObject) -> str:
        if item["class"] == "Directory":
            return repr(sorted((each.name, self._contents(each.item)) for each in _entries(item)))
        if "checksum" not in item and (path := local_path(item)):
            return self._checksums.of(os.path.realpath(path))
        return str(item.get("checksum") or item["contents"])

    def _lies_in_outdir(self, each: Named) -> bool:
        path = os.path.realpath(local_path(each.item) or "/")
        is_ours = self._is_temporary(path) or self._is_cached(path)
        return Path(path).is_relative_to(os.path.realpath(self._outdir)) and not is_ours

    def _describe(self, item: FileObject, above: tuple[str, ...] = ()) -> None:
        """Give a folder its whole listing, and a file its checksum."""
        path = local_path(item)
        if item["class"] == "Directory":
            real = os.path.realpath(path) if path else ""
            if path and "listing" not in item:
                item["listing"] = [] if real in above else list(_listing(path))
            for entry in item["listing"]:
                self._describe(entry, (*above, real))
        elif self._add_checksums and "checksum" not in item:
            if path:
                item["checksum"] = self._checksums.of(os.path.realpath(path))
                item["size"] = os.path.getsize(path)
            else:
                item.update(literal_checksum(item))

    def _prepare(self, each: Named) -> tuple[str, list[tuple[str, str]], bool] | None:
        """Make a draft of an output, unless it is in its place already.

        Return the draft, the files that were copied into it, and whether it counts as moved.
        """
        target, path = os.path.join(self._outdir, each.name), local_path(each.item)
        source = os.path.realpath(path) if path else ""
        self.sources.add(source)
        if source and (source == os.path.realpath(target) or self._is_same(source, target)):
            return None
        if each.item["class"] == "Directory" and os.path.isdir(target):
            target = os.path.realpath(target)  # it may be a link to another disk
        os.makedirs(os.path.dirname(target), exist_ok=True)
        draft = os.path.join(os.path.dirname(target), _DRAFT.format(secrets.token_hex(6)))
        self._drafts.add(draft)
        self._copied = []
        self._build(each.item, draft)
        return draft, self._copied, not source or (self._move and self._is_temporary(source))

    def _is_same(self, source: str, target: str) -> bool:
        """Tell, without reading, whether the target is still the copy that an earlier run made."""
        try:
            if not os.path.isdir(source):
                checksum = self._checksums.known(os.path.realpath(target))
                return bool(checksum) and checksum == self._checksums.known(
                    os.path.realpath(source)
                )
            names = sorted(os.listdir(source))
            pairs = [(os.path.join(source, name), os.path.join(target, name)) for name in names]
            return names == sorted(os.listdir(target)) and all(
                os.path.islink(one) and os.readlink(one) == os.readlink(other)
                if os.path.islink(other)
                else self._is_same(one, other)
                for one, other in pairs
            )
        except OSError:
            return False

    def _build(self, item: FileObject, draft: str) -> None:
        if path := local_path(item):
            source = os.path.realpath(path)
            self.sources.add(source)
            self._copy(source, draft, (source,))
        elif item["class"] == "File":
            Path(draft).write_text(item["contents"], "utf-8")
        else:
            os.mkdir(draft)
        if item["class"] == "Directory":
            # A real folder's entries are there already, unless an expression has added some.
            there = set(os.listdir(draft))
            for entry in _entries(item):
                if entry.is_new and entry.name not in there:
                    os.makedirs(os.path.dirname(os.path.join(draft, entry.name)), exist_ok=True)
                    self._build(entry.item, os.path.join(draft, entry.name))

    def _copy(self, source: str, draft: str, above: tuple[str, ...]) -> None:
        """Copy a file or a folder. `above` has the real paths from the output down to this one."""
        if not os.path.isdir(source):
            self._copy_file(source, draft)
            return
        os.mkdir(draft)
        for name in os.listdir(source):
            path, copy = os.path.join(source, name), os.path.join(draft, name)
            real = os.path.realpath(path)
            if real != path and (target := self._link_target(path, real, above)):
                os.symlink(target, copy)
            elif real not in self._drafts and (os.path.isdir(real) or os.path.isfile(real)):
                self._copy(real, copy, (*above, real))
        shutil.copystat(source, draft)

    def _link_target(self, link: str, real: str, above: tuple[str, ...]) -> str | None:
        """Return the target for a link in a delivered folder; None to copy its contents."""
        if container_of(real, above[:1]) and container_of(link, above[:1]):
            return os.path.relpath(real, os.path.dirname(link))
        if not os.path.exists(real) or any(container_of(folder, [real]) for folder in above):
            return os.readlink(link)  # it is broken, or it leads to a folder around it
        is_moved = self._move and self._is_temporary(above[0])
        return (
            real if is_moved and not (self._is_temporary(real) or self._is_cached(real)) else None
        )

    def _copy_file(self, source: str, draft: str) -> None:
        # Only one name may share the source's data, or editing one output would change another.
        if self._move and self._is_temporary(source) and source not in self.moved:
            self.moved.add(source)
            with contextlib.suppress(OSError):  # on another disk, for one
                os.link(source, draft)
                return
        checksum = self._checksums.known(source) if self._is_cached(source) else None
        if self._link and self._is_cached(source):
            with contextlib.suppress(OSError):  # on another disk, or with too many links
                written = _written(source)
                os.link(source, draft)
                self._linked |= {source: (checksum, written)} if checksum else {}
                return
        shutil.copy2(source, draft)
        if checksum:
            self._copied.append((checksum, draft))

    def _commit(self, draft: str, copied: list[tuple[str, str]], moved: bool, target: str) -> None:
        """Rename a draft. As in cwltool, a moved folder joins an old one; a copy replaces it."""
        if os.path.isdir(draft) and os.path.isdir(target):
            target = os.path.realpath(target)
            others = {name for name, _ in walk(target)} - {name for name, _ in walk(draft)}
            with signals_deferred():
                if moved:
                    _merge(draft, target)
                elif others:
                    set_aside(target)
                    os.rename(draft, target)
                else:
                    self._drafts.add(old := f"{draft}.old")
                    os.rename(target, old)
                    os.rename(draft, target)
                    _remove(old)
            if moved and others:
                count = plural(len(others), "file")
                logger.warning("%s also holds %s that this run did not make.", target, count)
        else:
            _replace(draft, target)
        for checksum, path in copied:
            self._checksums.remember_copy(os.path.realpath(target + path[len(draft) :]), checksum)


def _written(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _listing(folder: str) -> Iterator[FileObject]:
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if os.path.isdir(path) or os.path.isfile(path):  # not a broken link, a pipe or a socket
            kind = "Directory" if os.path.isdir(path) else "File"
            yield {"class": kind, "location": location_of(path), "basename": name}


def _entries(folder: FileObject) -> list[Named]:
    """Name a folder's entries. Those of a literal come from anywhere, so their names can clash."""
    if not is_literal(folder):
        return [Named(entry, entry["basename"], True) for entry in folder["listing"]]
    namer = Namer()
    entries = enumerate(folder["listing"], 1)
    return [each for number, entry in entries for each in namer.name(entry, repeat=number)]


def _relocate(item: FileObject, path: str) -> None:
    for entry in _entries(item) if item["class"] == "Directory" else ():
        _relocate(entry.item, os.path.join(path, entry.name))
    item["location"] = location_of(path)
    item.pop("contents", None)


def _merge(draft: str, target: str) -> None:
    os.chmod(draft, os.stat(draft).st_mode | stat.S_IRWXU)
    for name in os.listdir(draft):
        new, old = os.path.join(draft, name), os.path.join(target, name)
        if _is_folder(new) and _is_folder(old):
            _merge(new, old)
        else:
            _replace(new, old)


def _replace(draft: str, target: str) -> None:
    if os.path.lexists(target) and _is_folder(target) != _is_folder(draft):
        set_aside(target)
    os.replace(draft, target)


def set_aside(path: str) -> None:
    """Rename a file or a folder that is in the way of an output, and warn of that."""
    names = (f"{path}.replaced{f'_{number}' * (number > 1)}" for number in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    os.rename(path, aside)
    logger.warning("%s was in the way, and this run did not make it. It is now %s.", path, aside)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_folder(path):
        os.chmod(path, 0o700)
        remove_tree(path)
    else:
        Path(path).unlink(missing_ok=True)
