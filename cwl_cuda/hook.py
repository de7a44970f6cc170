"""Makes the literal `cwltool --enable-ext` run through this package.

cwltool has no plugin entry point. So in a Python that was started with that flag, a .pth file calls
`install` as cwltool is imported, and `install` has `cwltool.main.main` wrapped.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

_AS_SCRIPT = "import sys, cwltool.main; sys.exit(cwltool.main.run())"


def install() -> None:
    """Wait for the import."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    _searching = False

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "cwltool.main" or cls._searching:
            return None
        cls._searching = True
        try:
            spec = find_spec(name)
        finally:
            cls._searching = False
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        SourceFileLoader(self.name, self.path).exec_module(module)
        if plain := getattr(module, "main", None):
            vars(module)["main"] = _wrapped(plain)

    def get_code(self, fullname: str) -> CodeType:
        """Return what `python -m cwltool.main` runs, which never comes to `exec_module`."""
        return compile(_AS_SCRIPT, self.path, "exec")


def _wrapped(plain: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(plain)
    def main(*args: Any, **kwargs: Any) -> int:
        # A program with arguments of its own, such as cwl-cuda itself, gets what it asked for.
        if kwargs or args not in ((), (sys.argv[1:],)):
            return plain(*args, **kwargs)
        from cwl_cuda.cli.main import hooked

        return hooked(plain)

    return main
