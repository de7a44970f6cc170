"""--cachedir, as one run uses it: finding a task's result, and saving a new one."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import FileIO
from typing import Any

from cwltool.errors import WorkflowException
from cwltool.process import compute_checksums
from cwltool.stdfsaccess import StdFsAccess

from cwl_cuda.backends.base import Backend, Step
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import Once, logger
from cwl_cuda.request.model import GpuRequest
from cwl_cuda.runner.cwl.objects import container_of, file_objects, local_path, paths_in
from cwl_cuda.runner.results import links, old_entries
from cwl_cuda.runner.results.checksums import Checksums, StoppedError
from cwl_cuda.runner.results.contents import Contents, UncacheableError
from cwl_cuda.runner.results.handouts import Handouts
from cwl_cuda.runner.results.image_ids import ImageIds, LocalImage
from cwl_cuda.runner.results.keying import Keyed, KeyMaker
from cwl_cuda.runner.results.manifest import (
    Files,
    Manifest,
    describe_file,
    find_mismatch,
    read_manifest,
    walk,
)
from cwl_cuda.runner.results.notes import Notes
from cwl_cuda.runner.results.store import BusyError, Entry, Store
from cwl_cuda.runner.tasks.task import Task, resources_of

_MOST_PROBES = 16  # GPU counts above the least, under which a result is looked for


class CacheError(CwlCudaError):
    """The cache cannot be written, which ends the run."""


class _UnusableError(Exception):
    """An entry cannot serve a task. The message says why."""


@dataclass(frozen=True)
class Hit:
    """A result that was found."""

    folder: str
    outputs: Any


@dataclass(frozen=True)
class Draft:
    """The entry in which an attempt works. Its key is locked until the task is released."""

    entry: Entry
    keyed: Keyed
    image: LocalImage | None
    lock: FileIO


@dataclass
class _Search:
    """What is known so far about one task's result."""

    keys: dict[int, Keyed] = field(default_factory=dict)  # by GPU count
    refused: set[str] = field(default_factory=set)  # the entries that have been found unusable
    reason: str | None = None  # why the first of those was
    explained: bool = False
    reserved: str | None = None  # the key under which the run's identical tasks wait for this one
    draft: Draft | None = None


class Cache:
    """One run's use of the cache. Threads may call it at once, each for a different task.

    `find` and `begin` raise BusyError while the result is being made elsewhere.
    """

    def __init__(self, cachedir: str, backend: Backend, handouts: Handouts) -> None:
        self._handouts = handouts
        self._store = store = Store(cachedir)
        self._old_root = os.path.abspath(cachedir) if old_entries.has_old_entries(cachedir) else ""
        self._is_stopping = backend.stop.is_set
        self.checksums = Checksums(self._notes("checksums.v1"), lambda: self._is_stopping())
        self._last_results = self._notes("steps.v1")  # by each step's name
        self._contents = Contents(self.checksums, store.holds)
        self._keys = KeyMaker(backend.settings, self._contents, remote=backend.remote)
        self.images = ImageIds(self._contents)
        self._searches: dict[Task, _Search] = {}
        self._makers: dict[str, Task] = {}  # by key
        self._once = Once()

    def _notes(self, name: str) -> Notes:
        store = self._store
        return Notes([area / name for area in store.areas()], lambda: store.own_area() / name)

    def find(self, task: Task, obtainable: int) -> Hit | None:
        """Look for a result, given how many GPUs the task could have now.

        After a miss, the run's identical tasks wait for this one.
        """
        search = self._searches.setdefault(task, _Search())
        counts = _usable_counts(task.step, obtainable)
        with self._skipping_uncacheable(task):
            keys = [self._key(task, count).key.digest for count in counts]
            if any(self._makers.get(key, task) is not task for key in keys):
                raise BusyError
            # Asked first: a run that finishes between the two questions must not be missed.
            being_made = any(map(self._store.is_being_made, keys))
            for look in (self._find_entry, self._find_old_entry):
                if hit := next(filter(None, (look(task, count) for count in counts)), None):
                    return hit
            if being_made or self._makers.setdefault(keys[0], task) is not task:
                raise BusyError
            search.reserved = keys[0]
            self._explain_miss(task, search.keys[obtainable])
        return None

    def begin(self, task: Task, count: int) -> Hit | Draft | None:
        """Return the entry for an attempt to work in, unless the result has come meanwhile."""
        with self._skipping_uncacheable(task):
            keyed = self._key(task, count)
            key = keyed.key.digest
            if self._store.is_being_made(key):
                raise BusyError
            if hit := self._find_entry(task, count):
                return hit
            image = self.images.of(task.image)
            with self._naming_errors():
                entry, lock = self._store.claim(key)
                self._searches[task].draft = draft = Draft(entry, keyed, image, lock)
                for abandoned in self._store.abandoned(key):
                    remove_tree(str(abandoned.folder))
                entry.folder.mkdir(0o700)  # until it is known to hold no secret
            return draft
        return None

    def save(self, task: Task, job: Any, outputs: Any, exit_code: int | None) -> None:
        """Make a draft into a result. `exit_code` is None if the attempt has not succeeded."""
        draft = self._searches[task].draft
        assert draft
        entry, secrets = draft.entry, task.context.secret_store
        with self._naming_errors():
            for path in job.staged_secrets(secrets):
                if not container_of(path, paths_in(outputs)):
                    os.unlink(path)
            if exit_code is None:
                return
            files = self._describe(str(entry.folder), draft.keyed)
            if (own := self._handouts.path_to(str(entry.folder))) != str(entry.folder):
                outputs.update(
                    _collect(task, draft.keyed.job.gpus or 0, own, job.builder.outdir, exit_code)
                )
            with contextlib.suppress(StoppedError):
                self._add_checksums(task, outputs)
            image = self.images.ask(task.image) if task.image else None
            if changed := self._what_changed(draft, job, image):
                logger.warning("[job %s] is not cached, because %s.", task.name, changed)
                task.cacheable = False
                return
            private = bool(secrets and secrets.has_secret(job.joborder))
            if not private:
                entry.folder.chmod(entry.folder.parent.stat().st_mode)
            facts = {"exit_code": exit_code, "outdir": job.builder.outdir, "date": time.time()}
            manifest = _manifest(task, draft.keyed, image or draft.image, files=files, **facts)
            manifest.write(entry.manifest, private=private)
        self._note_result(task, entry)

    def release(self, task: Task) -> None:
        """Let other tasks and runs make the result that this task was going to make."""
        if search := self._searches.get(task):
            if search.draft:
                search.draft.lock.close()
            if search.reserved and self._makers.get(search.reserved) is task:
                del self._makers[search.reserved]
            search.draft = search.reserved = None

    def forget(self, task: Task) -> None:
        """Let go of a task that has ended."""
        self.release(task)
        self._searches.pop(task, None)
        if task.in_place:
            self._contents.forget_listings()

    def outlive_steps(self) -> None:
        """Go on giving checksums for delivery, which comes after the steps have been stopped."""
        self._is_stopping = lambda: False

    def close(self) -> None:
        """End the run, once its outputs are delivered. Its entries may now be pruned."""
        self._store.close()

    def _key(self, task: Task, count: int) -> Keyed:
        keys = self._searches[task].keys
        if count not in keys:
            keys[count] = self._keys.make(task, count, next(iter(keys.values()), None))
        return keys[count]

    def _find_entry(self, task: Task, count: int) -> Hit | None:
        search = self._searches[task]
        for entry in self._store.finished(search.keys[count].key.digest):
            if entry.name in search.refused:
                continue
            self._store.use(entry)
            try:
                hit = self._open(task, count, entry)
            except (_UnusableError, OSError, ValueError, WorkflowException) as error:
                search.refused.add(entry.name)
                search.reason = search.reason or _reason(error)
            else:
                self._note_result(task, entry)
                return hit
        return None

    def _open(self, task: Task, count: int, entry: Entry) -> Hit:
        """Check an entry against its manifest and against the task, and collect its outputs."""
        keyed, manifest = self._searches[task].keys[count], read_manifest(entry.manifest)
        if manifest.key != keyed.key.digest:
            raise _UnusableError("the manifest of its result is another job's")
        if not _is_same_image(self.images.of(task.image), manifest.image_id, manifest.date):
            raise _UnusableError("the image changed")
        folder = str(entry.folder)
        if manifest.old_folder:
            folder = os.path.join(self._old_root or self._store.root, manifest.old_folder)
        real = os.path.realpath(folder)
        if mismatch := find_mismatch(real, manifest.files, self.checksums):
            raise _UnusableError(mismatch)
        links.refresh_input_links(
            real,
            manifest.files,
            keyed.digests_by_path,
            lambda path: self._contents.of(path).digest,
            may_change=not manifest.old_folder,
        )
        outputs = _collect(
            task, count, self._handouts.path_to(folder), manifest.outdir, manifest.exit_code
        )
        self._add_checksums(task, outputs)
        return Hit(folder, outputs)

    def _find_old_entry(self, task: Task, count: int) -> Hit | None:
        """Use an entry in cwltool's layout, and give it a manifest so that damage shows later."""
        search = self._searches[task]
        keyed = search.keys[count]
        if not self._old_root or search.refused:  # a damaged entry may be that same one
            return None
        try:
            resources, checksum = resources_of(task.step, count), self._checksum_for_old_key(keyed)
            key = task.tool.old_cache_key(task.job_order, task.context, resources, checksum)
        except (OSError, WorkflowException):  # cwltool could not have cached this job
            return None
        if not (found := old_entries.find_old_entry(self._old_root, key, keyed.job)):
            return None
        try:
            return self._adopt(task, count, *found)
        except (_UnusableError, OSError, ValueError, WorkflowException) as error:
            search.refused.add("old")
            search.explained, reason = True, _reason(error)
            message = (
                f"[job {task.name}] runs again: {reason}. Its entry is from plain cwltool or an "
                "earlier release. Check any results that were made from that entry."
            )
            self._once.say(message, key=reason)
            return None

    def _adopt(self, task: Task, count: int, folder: str, date: float) -> Hit:
        keyed, image = self._searches[task].keys[count], self.images.of(task.image)
        if missing := old_entries.left_out(task, keyed.job):
            raise _UnusableError(f"the old key leaves out {missing}")
        if not _is_same_image(image, None, date):
            raise _UnusableError("the image is newer than the old entry")
        real = os.path.realpath(folder)
        own = self._handouts.path_to(folder)
        outputs = _collect(task, count, own, real, 0)
        files = self._describe(real, keyed)
        self._add_checksums(task, outputs)
        delivered = [path for path in map(local_path, file_objects(outputs)) if path]
        for name in (name for name, record in files.items() if record["kind"] == "link"):
            link = os.path.join(own, name)
            if container_of(link, delivered) and not container_of(
                os.path.realpath(link), [os.path.realpath(own)]
            ):
                raise _UnusableError("an output of the old entry links to a file outside it")
        old_folder = os.path.relpath(folder, self._old_root)
        facts = {"exit_code": 0, "outdir": real, "date": date, "old_folder": old_folder}
        with contextlib.suppress(OSError, CwlCudaError, BusyError):  # a read-only cache has hits
            entry, lock = self._store.claim(keyed.key.digest)
            with lock:
                manifest = _manifest(task, keyed, image, files=files, **facts)
                manifest.write(entry.manifest, private=False)
            self._note_result(task, entry)
        return Hit(folder, outputs)

    def _checksum_for_old_key(self, keyed: Keyed) -> Any:
        def checksum(location: str) -> str:
            # Files in a folder's listing are in the old key only by their sizes and times.
            path = keyed.paths.get(location)
            is_read = path and not keyed.contents[location].is_large
            return self.checksums.of(os.path.realpath(path)) if path and is_read else "sha1$hash"

        return checksum

    def _describe(self, folder: str, keyed: Keyed) -> Files:
        files, inputs = {}, keyed.digests_by_path
        for name, status in walk(folder):
            path = os.path.join(folder, name)
            link = links.describe_input_link(path, inputs) if os.path.islink(path) else None
            files[name] = link or describe_file(path, status, self.checksums)
        return files

    def _add_checksums(self, task: Task, outputs: Any) -> None:
        """Give the output files their checksums. cwltool would read every one of them again."""
        for item in file_objects(outputs) if task.context.compute_checksum is not False else ():
            if item["class"] == "File" and "checksum" not in item:
                if path := local_path(item):
                    item.pop("size", None)  # cwltool has it after the checksum
                    item["checksum"] = self.checksums.of(os.path.realpath(path))
                    item["size"] = os.path.getsize(path)
                elif "contents" in item:
                    compute_checksums(StdFsAccess(""), item)  # type: ignore[arg-type]

    def _what_changed(self, draft: Draft, job: Any, image: LocalImage | None) -> str | None:
        if image and draft.image and image.id != draft.image.id:
            return "its image changed during the run"
        try:
            path = self._keys.changed_input(draft.keyed, job.downloads())
        except StoppedError:
            return "the run stopped before its inputs could be checked"
        return path and f"{path} changed while the step waited or ran"

    def _note_result(self, task: Task, entry: Entry) -> None:
        self._last_results.put(_identity(task), f"{entry.key}/{entry.name}")

    def _explain_miss(self, task: Task, keyed: Keyed) -> None:
        """If this step has had a result before, say why that will not do."""
        search = self._searches[task]
        if search.explained:
            return
        search.explained = True
        reason = search.reason
        if not reason and (last := self._last_results.get(_identity(task))):
            reason = "its result is no longer in the cache"
            for area in self._store.areas():
                with contextlib.suppress(OSError, ValueError):
                    earlier = read_manifest(Entry(area, *last.split("/")).manifest).parts
                    if changes := keyed.key.changes_since(earlier):
                        reason = f"{_listed(changes)} changed"
        if reason:
            logger.info("[job %s] runs again: %s", task.name, reason)

    @contextlib.contextmanager
    def _skipping_uncacheable(self, task: Task) -> Iterator[None]:
        try:
            yield
        except UncacheableError as error:
            task.cacheable = False
            message = f"[job {task.name}] is not cached, because {error}."
            self._once.say(message, key=(task.tool, str(error)), level=logging.INFO)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CwlCudaError) as error:
            cause: Any = error.__cause__ or error
            raise CacheError(
                f"{self._store.root}/: cannot write to the cache: {cause.strerror}. Fix that, and "
                "run the same command again: what is cached already is kept."
            ) from error


def _usable_counts(step: Step, obtainable: int) -> list[int]:
    """Return the numbers of GPUs whose results can be reused, the likeliest first.

    A result is reused for any count in the request's range. A result made without a GPU is reused
    only if the step would get none now.
    """
    request = step.need.gpu or GpuRequest(count_min=0, count_max=0)
    low = max(request.count_min, min(obtainable, 1))
    asked = range(min(request.count_max, low + _MOST_PROBES), low - 1, -1)
    possible = range(min(step.fit.count_max, obtainable + _MOST_PROBES), obtainable, -1)
    return list(dict.fromkeys([obtainable, *possible, *asked]))


def _collect(task: Task, count: int, folder: str, seen_as: str, exit_code: int) -> Any:
    """Collect the outputs from a result's folder. `seen_as` is the path that the tool had."""
    if not os.path.exists(os.path.join(folder, "cwl.output.json")):  # it may hold that path
        seen_as = folder
    resources = resources_of(task.step, count)
    job = task.tool.preview(task.job_order, task.context, resources, seen_as)
    if not job.is_success(exit_code):
        raise _UnusableError(f"the exit code {exit_code} no longer counts as a success")
    outputs = job.collect_outputs(folder, exit_code)
    for path in paths_in(outputs):
        inside = (f"{path}/{name}" for name, _ in walk(path)) if os.path.isdir(path) else ()
        if container_of(path, [os.path.realpath(folder)]):
            for each in (path, *inside):
                if os.path.exists(each) and not os.access(each, os.R_OK):
                    raise _UnusableError("its result is private to another user")
    return outputs


def _is_same_image(image: LocalImage | None, recorded_id: str | None, date: float) -> bool:
    """Tell whether a result may have come from this host's image. Without one, any may."""
    if image is None:
        return True
    return image.id == recorded_id if recorded_id else image.date <= date


def _manifest(task: Task, keyed: Keyed, image: LocalImage | None, **facts: Any) -> Manifest:
    return Manifest(
        tool=task.step.tool or task.name,
        step=task.name,
        key=keyed.key.digest,
        parts=keyed.key.parts,
        image_id=image.id if image else None,
        **facts,
    )


def _identity(task: Task) -> str:
    return f"{task.step.workflow} {task.step.tool} {task.name}"


def _reason(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "its result is private to another user"
    if isinstance(error, WorkflowException):
        return "its outputs cannot be collected from the result"
    if isinstance(error, OSError) and error.strerror:
        return f"its result cannot be read: {error.strerror}"
    return str(error)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
