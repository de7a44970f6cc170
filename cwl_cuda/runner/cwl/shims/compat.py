"""Which cwltool this package works with. Imports nothing that an unsupported one might lack."""

import re
from importlib.metadata import PackageNotFoundError, version

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.uncompiled import compiled_modules

OLDEST, TOO_NEW = (3, 1, 20250110), (4,)
_RANGE = "cwltool>=3.1.20250110,<4"


def require_supported() -> None:
    """Raise CwlCudaError, with the remedy, if the installed cwltool is not supported."""
    try:
        installed = version("cwltool")
    except PackageNotFoundError:
        raise CwlCudaError(f'cwltool is not installed. Run: pip install "{_RANGE}"') from None
    release = [int(part) for part in re.findall(r"[0-9]+", installed)[:3]]
    if len(release) == 3:
        release[2] = int(str(release[2])[:8])  # a date, which may be followed by the time
    if not OLDEST <= tuple(release) < TOO_NEW:
        raise CwlCudaError(
            f'cwl-cuda does not support cwltool {installed}. Run: pip install "{_RANGE}"'
        )
    if compiled_modules():
        raise CwlCudaError(
            "this cwltool is compiled with mypyc, which forbids extending its jobs, and it was "
            "imported before its source could be chosen. Import cwl_cuda before cwltool."
        )
