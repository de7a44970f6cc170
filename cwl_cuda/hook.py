"""Makes the command `cwltool --enable-ext` run through this package.

cwltool has no plugin entry point. So when Python is started with that flag, a .pth file calls
`install`, which wraps `cwltool.main.main` as that module is imported.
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
    """Add the import hook that wraps `cwltool.main.main`."""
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
        """Return the code for `python -m cwltool.main`, which does not call `exec_module`."""
        return compile(_AS_SCRIPT, self.path, "exec")


def _wrapped(plain: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(plain)
    def main(*args: Any, **kwargs: Any) -> int:
        # A caller that passes its own arguments, such as cwl-cuda itself, gets plain cwltool.
        if kwargs or args not in ((), (sys.argv[1:],)):
            return plain(*args, **kwargs)
        from cwl_cuda.cli.main import hooked

        return hooked(plain)

    return main
