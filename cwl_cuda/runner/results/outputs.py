"""What becomes of a run's outputs at its end: they are delivered, or else they are kept."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cwl_cuda.backends.stop import signals_deferred
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.runner.cwl.documents.outputs import Expected, Missing
from cwl_cuda.runner.cwl.objects import (
    container_of,
    file_objects,
    paths_in,
)
from cwl_cuda.runner.cwl.workspace import Workspace
from cwl_cuda.runner.results.checksums import Checksums
from cwl_cuda.runner.results.delivery import Delivery
from cwl_cuda.runner.results.kept import Finished, keep
from cwl_cuda.runner.results.names import Named, Namer, name_outputs, without_missing
from cwl_cuda.runner.results.notes import Notes


class RunOutputs:
    """Collects one run's finished steps, and sees that none of their outputs is lost."""

    def __init__(
        self, expected: Mapping[str, Expected], workspace: Workspace, *, link: bool = False
    ) -> None:
        self.finished: list[Finished] = []
        self.delivered_samples: set[str] = set()
        self._link = link  # whether outputs may be hard links to the cache's files
        self._expected = expected
        self._workspace = workspace
        self.outdir = workspace.context.outdir and os.path.abspath(workspace.context.outdir)
        self._cachedir = workspace.context.cachedir and os.path.realpath(workspace.context.cachedir)
        self._delivered: set[str] | None = None  # real paths; None until delivery has ended

    @property
    def delivered_any(self) -> bool:
        """Whether any file or folder has reached --outdir."""
        return bool(self._delivered)

    def deliver(self, outputs: dict[str, Any], failed: bool, checksums: Checksums | None) -> Any:
        """Put the outputs into --outdir, and return the output object."""
        context, outputs = self._workspace.context, _unshared(outputs)
        if context.move_outputs == "leave":
            self._workspace.keep = True
            self._workspace.add_listings(outputs)
            self._delivered = paths_in(outputs)
        elif self.outdir:
            try:
                self._put(outputs, self.outdir, failed, checksums)
            except OSError as error:
                raise CwlCudaError(
                    f"the outputs could not be moved to {self.outdir}: {error}"
                ) from error
        return {
            port: without_missing(value, drop=self._expected.get(port, Expected()).drops_nulls)
            for port, value in outputs.items()
        }

    def keep_the_rest(self) -> str | None:
        """After a stop or a failure, keep what was not delivered. Return the folder, if any."""
        steps = [s for s in self.finished if s.folder and s.sample not in self.delivered_samples]
        if not any(map(self._has_more, steps)):
            return None
        if self._workspace.context.move_outputs == "leave" and self._delivered is not None:
            return self._workspace.roots[0]  # the output object names the present paths
        with signals_deferred():
            try:
                return keep(steps, self._workspace.outdir_prefix)
            except OSError:
                self._workspace.keep = True
                return os.path.dirname(self._workspace.outdir_prefix)

    def _has_more(self, step: Finished) -> bool:
        if self._delivered is None:
            return step.outputs is None or any(value is not None for value in step.outputs.values())
        folder = [os.path.realpath(step.folder or "")]
        own = (path for path in paths_in(step.outputs) if container_of(path, folder))
        return not all(container_of(path, self._delivered) for path in own)

    def prepare(
        self, outputs: Any, folder: Path, checksums: Checksums
    ) -> tuple[Any, list[Named], Delivery]:
        """Return a copy of one sample's outputs, their names, and their delivery to a folder."""
        outputs = _unshared(outputs)
        named = name_outputs(outputs, Namer((), self._identify), {}, lambda _: {})
        temporary = self._workspace.private_roots
        return outputs, named, self._delivery(str(folder), checksums, temporary)

    def _put(
        self, outputs: dict[str, Any], outdir: str, failed: bool, checksums: Checksums | None
    ) -> None:
        temporary = {os.path.realpath(step.folder) for step in self.finished if step.folder}
        temporary.update(self._workspace.private_roots)
        makers: dict[str, Mapping[str, Any]] = {
            item["location"]: step.scattered_inputs
            for step in (reversed(self.finished) if failed else ())
            for item in file_objects(step.outputs)
        }
        named = name_outputs(
            outputs,
            Namer(self._names_in_use(outdir), self._identify),
            self._expected if failed else {},
            lambda item: makers.get(item["location"], {}),
        )
        checksums = checksums or Checksums(Notes([], lambda: Path(os.devnull)), lambda: False)
        delivery = self._delivery(outdir, checksums, temporary)
        delivery.put(named)
        delivery.relocate(named, outdir)
        self._delivered = delivery.sources
        for path in delivery.moved if self._workspace.keep and not failed else ():
            with contextlib.suppress(OSError):  # --leave-tmpdir is no reason for a second copy
                os.unlink(path)

    def _delivery(self, outdir: str, checksums: Checksums, temporary: Collection[str]) -> Delivery:
        context = self._workspace.context
        return Delivery(
            outdir,
            checksums,
            move=context.move_outputs == "move",
            link=self._link,
            is_temporary=lambda path: bool(container_of(path, temporary)),
            is_cached=self._is_cached,
            add_checksums=context.compute_checksum is not False,
        )

    def _identify(self, path: str) -> str:
        # Identical steps reach one cached result by different paths, and each gets a copy.
        real = os.path.realpath(path)
        return os.path.normpath(path) if self._is_cached(real) else real

    def _is_cached(self, path: str) -> bool:
        return bool(self._cachedir and container_of(path, [self._cachedir]))

    def _names_in_use(self, outdir: str) -> list[str]:
        """Return the names of the cache and the temporary folders, if they lie in --outdir."""
        top = os.path.realpath(outdir)
        own = (Path(path) for path in (self._cachedir, *self._workspace.private_roots) if path)
        return [path.name for path in own if str(path.parent) == top]


def _unshared(value: Any) -> Any:
    """Return a copy in which no object occurs twice, so that each can be given its own place."""
    if isinstance(value, Mapping) and not isinstance(value, Missing):
        return {key: _unshared(item) for key, item in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value
