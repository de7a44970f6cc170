"""One folder around all of a run's temporary folders, so that none is left behind."""

import contextlib
import functools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, cast

from cwltool.context import RuntimeContext
from cwltool.stdfsaccess import StdFsAccess

from cwl_cuda.backends.stop import exit_on_signals, signals_deferred

_OUTDIRS = "cwl_cuda_outdirs"


class _RootedFsAccess(StdFsAccess):
    """Knows that the roots are real paths. cwltool resolves three folders in them for each job."""

    def __init__(self, roots: list[str], basedir: str) -> None:
        super().__init__(basedir)
        self._roots = roots

    def realpath(self, path: str) -> str:
        folder, _, name = path.rpartition(os.sep)
        if folder in self._roots and name.strip(".") and not os.path.islink(path):
            return path
        return super().realpath(path)


class Workspace:
    """A copy of a context whose prefixes lie inside new folders, the `roots`.

    Under --leave-tmpdir nothing is removed, so the folders lie where the prefixes say.
    """

    def __init__(self, context: RuntimeContext) -> None:
        self.context = context.copy()
        self.keep = not context.rm_tmpdir
        roots: dict[str, str] = {}
        for name in ("tmp_outdir_prefix", "tmpdir_prefix"):
            prefix = getattr(context, name)
            folder, stem = os.path.split(prefix)
            if prefix not in roots:
                own = folder if self.keep else tempfile.mkdtemp(prefix=stem, dir=folder)
                roots[prefix] = os.path.realpath(own)
            setattr(self.context, name, os.path.join(roots[prefix], stem if self.keep else ""))
        self.roots = list(roots.values())  # the one for outputs is first
        # Whatever is in these may be moved to --outdir. cwltool goes through them for every output,
        # so one root is far quicker than each job's folder.
        self.outdirs = set() if self.keep else {self.roots[0] + os.sep}
        setattr(self.context, _OUTDIRS, self.outdirs)
        if context.make_fs_access is StdFsAccess:
            self.context.make_fs_access = cast(Any, functools.partial(_RootedFsAccess, self.roots))

    def remove(self) -> None:
        """Remove the roots, unless they are to be kept."""
        with signals_deferred():
            for root in () if self.keep else self.roots:
                remove_tree(root)


@contextlib.contextmanager
def open_workspace(context: RuntimeContext) -> Iterator[Workspace]:
    """Yield a workspace that is removed afterwards, whenever a signal may come."""
    with exit_on_signals(), contextlib.ExitStack() as stack:
        with signals_deferred():
            workspace = Workspace(context)
            stack.callback(workspace.remove)
        yield workspace


@dataclass(frozen=True)
class Folders:
    """An attempt's folders, which cwltool makes only if it needs them."""

    outdir: str
    tmpdir: str
    stagedir: str

    @classmethod
    def fresh(cls, context: RuntimeContext) -> "Folders":
        """Return new names.

        They are random, as cwltool's are: an output that is a step's whole folder keeps its name
        in --outdir, where it must not meet another run's.
        """
        name = secrets.token_hex(6)
        folders = cls(
            f"{context.tmp_outdir_prefix}{name}",
            context.tmpdir or f"{context.tmpdir_prefix}{name}-tmp",
            context.stagedir or f"{context.tmpdir_prefix}{name}-stage",
        )
        if not context.rm_tmpdir:  # there is no private folder around them
            getattr(context, _OUTDIRS).add(folders.outdir)
            for path in astuple(folders):
                os.makedirs(path, 0o700, exist_ok=True)
        return folders

    def applied_to(self, context: RuntimeContext) -> RuntimeContext:
        """Return a copy of the context, for a job that works in these folders."""
        context = context.copy()
        context.outdir, context.tmpdir, context.stagedir = self.outdir, self.tmpdir, self.stagedir
        return context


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
