"""One folder around all of a run's temporary folders, so that none is left behind."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from cwltool.context import RuntimeContext


@contextlib.contextmanager
def workspace(context: RuntimeContext) -> Iterator[tuple[RuntimeContext, list[str]]]:
    """Yield a copy of the context with its prefixes inside new folders, and those folders."""
    context = context.copy()
    roots: dict[str, str] = {}
    try:
        for name in ("tmp_outdir_prefix", "tmpdir_prefix"):
            prefix = getattr(context, name)
            if prefix not in roots:
                folder, stem = os.path.split(prefix)
                roots[prefix] = os.path.realpath(tempfile.mkdtemp(prefix=stem, dir=folder))
            setattr(context, name, roots[prefix] + os.sep)
        yield context, list(roots.values())
    finally:
        for root in roots.values() if context.rm_tmpdir else ():
            _remove(root)


def name_folders(context: RuntimeContext, number: int) -> None:
    """Name a job's folders, which cwltool then makes only if it needs them."""
    context.outdir = context.outdir or f"{context.tmp_outdir_prefix}{number}-out"
    context.tmpdir = context.tmpdir or f"{context.tmpdir_prefix}{number}-tmp"
    context.stagedir = context.stagedir or f"{context.tmpdir_prefix}{number}-stage"


def _remove(root: str) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if os.path.exists(root):  # a tool has made a folder read-only
        for folder, children, _ in os.walk(root):
            for path in (os.path.join(folder, child) for child in children):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(root, ignore_errors=True)
