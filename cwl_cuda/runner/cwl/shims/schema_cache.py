"""cwltool's process-wide schemas."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from cwltool import main, process

from cwl_cuda.runner.cwl.shims.schema_parser import parse_quickly


def extensions_mention(text: str) -> bool:
    """Tell whether the extensions are enabled, with this text in their schema."""
    return text in process.custom_schemas.get("v1.0", ("", ""))[1]


def edit_extensions(edit: Callable[[str], str], requirements: Iterable[str]) -> None:
    """Enable the extensions, change their schema for every CWL version, and allow more classes."""
    main.setup_schema(argparse.Namespace(enable_ext=True), None)
    for version, (name, text) in list(process.custom_schemas.items()):
        process.use_custom_schema(version, name, edit(text))
    parse_quickly({name for name, _ in process.custom_schemas.values()})
    supported = process.supportedProcessRequirements
    supported.extend(name for name in requirements if name not in supported)


def reuse_basic_types() -> None:
    """Give cwltool File, Directory and Any from a schema that is loaded already.

    They are the same in every CWL version, and it would load all of v1.0's for them alone.
    """
    if process.SCHEMA_FILE is None and process.SCHEMA_CACHE:
        index: Any = next(iter(process.SCHEMA_CACHE.values()))[3].idx
        process.SCHEMA_ANY = index["https://w3id.org/cwl/salad#Any"]
        process.SCHEMA_DIR = index["https://w3id.org/cwl/cwl#Directory"]
        process.SCHEMA_FILE = index["https://w3id.org/cwl/cwl#File"]


def free_field_names(names: Iterable[str]) -> None:
    """Take field names out of the loaded vocabularies.

    Schema Salad reserves every field name, and documents have types of their own called `model`.
    """
    for name in names:
        for loader, *_ in process.SCHEMA_CACHE.values():
            loader.ctx.pop(name, None)
