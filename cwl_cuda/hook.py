"""Makes the literal `cwltool --enable-ext` run through this package.

cwltool has no plugin entry point. So a .pth file calls `install` in any Python that is started
with that flag, and `install` wraps `cwltool.main.run` if and when that module is imported.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def install() -> None:
    """Wait for the import, unless CWL_CUDA_DISABLE is set."""
    disabled = os.environ.get("CWL_CUDA_DISABLE", "").lower() not in ("", "0", "false", "no", "off")
    # A virtual environment with both lib and lib64 has its .pth files read twice.
    if not disabled and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> Any:
        if name != "cwltool.main":
            return None
        sys.meta_path.remove(cls)
        spec: Any = find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                if plain := getattr(module, "run", None):
                    vars(module)["run"] = _wrapped(plain)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _wrapped(plain: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(plain)
    def run(*args: Any, **kwargs: Any) -> int:
        if args or kwargs:  # a program with ideas of its own, such as cwl-cuda itself
            return plain(*args, **kwargs)
        from cwl_cuda.cli.main import hooked

        return hooked(plain)

    return run
