"""Imports cwltool from its source files, even if a compiled build is installed.

conda-forge compiles cwltool with mypyc, and compiled classes cannot be subclassed. The `.py` files
are installed next to the compiled ones.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import (
    ExtensionFileLoader,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
)
from importlib.util import spec_from_file_location


def prefer_source() -> None:
    """Import cwltool from source from now on, unless a compiled module is already loaded."""
    if _Finder not in sys.meta_path and not compiled_modules():
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def compiled_modules() -> list[str]:
    """Return those of cwltool's modules that have been imported in their compiled form."""
    return [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "cwltool"
        and isinstance(getattr(module, "__loader__", None), ExtensionFileLoader)
    ]


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == "cwltool" else None
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            folder, file = os.path.split(spec.loader.path)
            source = os.path.join(folder, f"{file.partition('.')[0]}.py")
            if os.path.exists(source):
                return spec_from_file_location(name, source, loader=SourceFileLoader(name, source))
        return spec
