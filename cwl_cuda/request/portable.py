"""Telling authors how to write a block that other runners read too."""

import json
from typing import Any

from cwl_cuda.request.blocks import Block, as_written
from cwl_cuda.request.dialects import NAMESPACES, VERSIONS


def portability_warning(block: Block, class_as_written: str | None) -> str | None:
    """Return one warning with the text to paste, if the block needs one.

    `class_as_written` is given where the class name itself is not the portable one.
    """
    faults = [f"the class {class_as_written} as it is declared here"] if class_as_written else []
    entries: dict[str, Any] = {}
    for name, field, value in block.fields():
        if field.portable:
            faults.append(name)
        if field.meaning in VERSIONS and value is not None:
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, str) for item in items):
                faults.append(f"{name} without quotes")
            value = [*map(as_written, items)] if isinstance(value, list) else as_written(value)
        if field.portable == "cudaDeviceCountMax":
            entries.setdefault("cudaDeviceCountMin", 1)
        entries[field.portable or name] = value
    if not faults:
        return None
    prefix = block.kind.value.partition(":")[0]
    lines = [
        f"{block.where}: other CWL runners do not read {', '.join(faults)}. The portable form is:",
        "  $namespaces:",
        f'    {prefix}: "{NAMESPACES[prefix]}"',
        f"  {'requirements' if block.required else 'hints'}:",
        f"    {block.kind.value}:{'' if entries else ' {}'}",
        *(f"      {name}: {json.dumps(value, default=str)}" for name, value in entries.items()),
    ]
    return "\n".join(lines)
