"""One step's use of the cache: `find` its result, or else `begin` an entry and `save` it."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from io import FileIO
from typing import Any, NamedTuple

from cwl_cuda.backends.step import Step
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import logger
from cwl_cuda.request.model import GpuRequest
from cwl_cuda.runner.cwl.call import ToolCall
from cwl_cuda.runner.cwl.objects import container_of, paths_in
from cwl_cuda.runner.cwl.shims.jobs import Staging
from cwl_cuda.runner.results import reuse
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.checksums import StoppedError
from cwl_cuda.runner.results.contents import UncacheableError
from cwl_cuda.runner.results.handles import Handle
from cwl_cuda.runner.results.image_ids import LocalImage
from cwl_cuda.runner.results.keying import Keyed
from cwl_cuda.runner.results.manifest import read_manifest
from cwl_cuda.runner.results.reuse import Hit
from cwl_cuda.runner.results.store import BusyError, Entry, find_old_entry

_MOST_PROBES = 16  # GPU counts above the least, under which a result is looked for


class _Draft(NamedTuple):
    """The entry in which an attempt works. Its key is locked meanwhile."""

    entry: Entry
    keyed: Keyed
    image: LocalImage | None
    lock: FileIO


class Lookup:
    """`find` and `begin` may be slow. They raise BusyError while the result is made elsewhere."""

    def __init__(self, cache: Cache, call: ToolCall, step: Step) -> None:
        self.is_cacheable = True
        self.adopted: Handle | None = None  # the job that `begin` has taken over from a killed run
        self._cache, self._call, self._step = cache, call, step
        self._keys: dict[int, Keyed] = {}  # by GPU count
        self._refused: set[str] = set()  # the entries that have been found unusable
        self._reason: str | None = None  # why the first of them was
        self._explained = False
        self._reserved: str | None = None  # the key under which identical steps wait for this one
        self._draft: _Draft | None = None

    def find(self, obtainable: int) -> Hit | None:
        """Look for a result, given how many GPUs the step could have now.

        After a miss, the run's identical steps wait for this one until it calls `release`.
        """
        makers = self._cache.makers
        with self._skipping_uncacheable(), self._cache.checksums.turns.ranked(self._step.rank):
            options = [self._key(count) for count in _usable_counts(self._step, obtainable)]
            keys = [keyed.key.digest for keyed in options]
            for key in (key for key in keys if makers.get(key, self) is not self):
                raise BusyError(key)
            # Asked first, so that a run which finishes between the two questions is not missed.
            being_made = any(map(self._cache.store.is_being_made, keys))
            for look in (self._find_entry, self._find_old_entry):
                if hit := next(filter(None, map(look, options)), None):
                    return hit
            for key in keys:
                self._cache.left_jobs.note_need(key)
            if being_made:
                raise BusyError
            if self._reserved is None and makers.setdefault(keys[0], self) is not self:
                raise BusyError(keys[0])
            self._reserved = self._reserved or keys[0]
            self._explain_miss(options[0])
        return None

    def begin(self, step: Step, count: int) -> Hit | str | None:
        """Return the folder for an attempt to work in, unless the result has come meanwhile."""
        store, self.adopted = self._cache.store, None
        with self._skipping_uncacheable():
            if not self.is_cacheable:
                return None
            keyed = self._key(count)
            if store.is_being_made(key := keyed.key.digest):
                raise BusyError
            if hit := self._find_entry(keyed):
                return hit
            image = self._cache.images.of(self._call.image)
            with self._cache.writing():
                entry, lock = store.claim(key)
                self._draft = _Draft(entry, keyed, image, lock)
            if left := self._cache.left_jobs.adopt(key, step, image.id if image else None):
                entry, self.adopted = left
                self._draft = self._draft._replace(entry=entry)
                return str(entry.folder)
            with self._cache.writing():
                for abandoned in store.abandoned(key):
                    remove_tree(str(abandoned.folder))
                entry.folder.mkdir(0o700)  # private until it is known to hold no secret
            logger.info(
                "[job %s] Output of job will be cached in %s", self._call.name, entry.folder
            )
            return str(entry.folder)
        return None

    def keep_job(self, staging: Staging, job: Any) -> None:
        """Store the handle of the cluster's job that is about to work in that folder."""
        draft = self._draft
        assert draft
        keyed = draft.keyed
        handle = Handle(
            backend=self._cache.left_jobs.backend_name,
            job=job,
            workflow=self._step.workflow,
            folder=str(draft.entry.folder),
            staging=staging,
            inputs={path: keyed.contents[location] for location, path in keyed.paths.items()},
            image_id=draft.image.id if draft.image else None,
        )
        with self._cache.writing():
            handle.write(draft.entry)

    def changed_under_adopted_job(self) -> str | None:
        """Return an input of the adopted job that has changed since it was submitted."""
        return self.adopted.changed_input(self._cache.contents) if self.adopted else None

    def save(self, job: Any, outputs: Any, exit_code: int | None) -> None:
        """Make that folder into a result. `exit_code` is None if the attempt has not succeeded."""
        draft = self._draft
        assert draft
        with draft.lock, self._cache.writing(), contextlib.ExitStack() as afterwards:
            afterwards.callback(draft.entry.handle.unlink, missing_ok=True)
            for path in job.staged_secrets(self._call.context.secret_store):
                if not container_of(path, paths_in(outputs)):
                    os.unlink(path)
            if exit_code is not None:
                self.is_cacheable = False  # until the manifest is written
                self.is_cacheable = self._save_result(draft, job, outputs, exit_code)

    def abandon(self) -> None:
        """Give up the entry of an attempt that was prepared, but is not run."""
        if self._draft:
            self._draft.lock.close()
            self._draft = None

    @property
    def reserved(self) -> str | None:
        """The key of the result that this step has undertaken to make."""
        return self._reserved

    def release(self) -> str | None:
        """Let other steps and runs make this result. Return the key that was reserved."""
        if self._draft:
            self._draft.lock.close()
        key, self._reserved = self._reserved, None
        self._cache.makers.pop(key or "", None)
        return key

    def _save_result(self, draft: _Draft, job: Any, outputs: Any, exit_code: int) -> bool:
        cache, call, keyed, folder = self._cache, self._call, draft.keyed, draft.entry.folder
        files = reuse.describe_folder(cache, keyed, str(folder))
        if (own := cache.handouts.path_to(str(folder))) != str(folder):
            outputs.update(reuse.collect(keyed, own, job.builder.outdir, exit_code))
        with contextlib.suppress(StoppedError):
            reuse.add_checksums(cache, keyed, outputs)
        image = cache.images.ask(call.image) if call.image else None
        if changed := self._what_changed(draft, job, image):
            logger.warning("[job %s] is not cached, because %s.", call.name, changed)
            return False
        secrets = call.context.secret_store
        private = bool(secrets and secrets.has_secret(job.joborder))
        if not private:
            folder.chmod(folder.parent.stat().st_mode)
        facts = {"exit_code": exit_code, "outdir": job.builder.outdir, "date": time.time()}
        manifest = reuse.manifest_of(keyed, image or draft.image, files=files, **facts)
        manifest.write(draft.entry.manifest, private=private)
        self._note_result(draft.entry)
        return True

    def _what_changed(self, draft: _Draft, job: Any, image: LocalImage | None) -> str | None:
        if image and draft.image and image.id != draft.image.id:
            return "its image changed during the run"
        try:
            path = self._cache.keys.changed_input(draft.keyed, job.downloads())
        except StoppedError:
            return "the run stopped before its inputs could be checked"
        return path and f"{path} changed while the step waited or ran"

    def _key(self, count: int) -> Keyed:
        if count not in self._keys:
            other = next(iter(self._keys.values()), None)
            self._keys[count] = self._cache.keys.make(self._call, self._step, count, other)
        return self._keys[count]

    def _find_entry(self, keyed: Keyed) -> Hit | None:
        for entry in self._cache.store.finished(keyed.key.digest):
            if entry.name in self._refused:
                continue
            self._cache.store.use(entry)
            try:
                hit = reuse.open_entry(self._cache, keyed, entry)
            except (OSError, ValueError) as error:
                self._refused.add(entry.name)
                self._reason = self._reason or _reason(error)
            else:
                self._note_result(entry)
                return hit
        return None

    def _find_old_entry(self, keyed: Keyed) -> Hit | None:
        cache, gpus = self._cache, keyed.job.gpus
        if not cache.old_root or self._refused:  # a damaged entry may be this same old one
            return None
        key = cache.keys.old_key(keyed)
        if not (found := key and find_old_entry(cache.old_root, key, gpus, keyed.job.simulated)):
            return None
        try:
            return reuse.open_old_entry(cache, keyed, *found)
        except (OSError, ValueError) as error:
            self._refused.add(found[0])
            self._explained, reason = True, _reason(error)
            message = (
                f"[job {self._call.name}] runs again: {reason}. Its entry is from plain cwltool or "
                "an earlier release. Check any results that were made from that entry."
            )
            cache.once.say(message, key=reason)
            return None

    @property
    def _identity(self) -> str:
        """What makes this the same step in another run."""
        return f"{self._step.workflow} {self._step.tool} {self._call.name}"

    def _note_result(self, entry: Entry) -> None:
        self._cache.last_results.put(self._identity, f"{entry.key}/{entry.name}")

    def _explain_miss(self, keyed: Keyed) -> None:
        """If this step has had a result before, say why that result will not do."""
        if self._explained:
            return
        self._explained, reason = True, self._reason
        if not reason and (last := self._cache.last_results.get(self._identity)):
            reason = "its result is no longer in the cache"
            for area in self._cache.store.areas():
                with contextlib.suppress(OSError, ValueError):
                    earlier = read_manifest(Entry(area, *last.split("/")).manifest).parts
                    if changes := keyed.key.changes_since(earlier):
                        reason = f"{_listed(changes)} changed"
        if reason:
            logger.info("[job %s] runs again: %s", self._call.name, reason)

    @contextlib.contextmanager
    def _skipping_uncacheable(self) -> Iterator[None]:
        try:
            yield
        except UncacheableError as error:
            self.is_cacheable = False
            message = f"[job {self._call.name}] is not cached, because {error}."
            self._cache.once.say(message, key=(self._call.tool, str(error)), level=logging.INFO)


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


def _reason(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "its result is private to another user"
    if isinstance(error, OSError) and error.strerror:
        return f"its result cannot be read: {error.strerror}"
    return str(error)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
