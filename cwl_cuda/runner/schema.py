"""Registering the schemas beside cwltool's own extensions."""

import argparse
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from cwltool import main, process

from cwl_cuda.request.dialects import CLASSES, FIELDS, PLACEMENT, Kind

_FILES = ("cuda-requirement.yml", "placement.yml")
_IMPORT = "- $import: https://w3id.org/cwl/CommonWorkflowLanguage.yml\n"
_THEIR_RECORD = re.compile(r"^- name: CUDARequirement\n(?:(?!- ).*\n)*", re.MULTILINE)


def register_schemas() -> None:
    """Add our records to cwltool's extensions, for every CWL version."""
    if PLACEMENT in process.custom_schemas.get("v1.0", ("", ""))[1]:
        return
    try:
        folder = files("cwl_cuda.schemas")
    except ModuleNotFoundError:  # imported from a checkout, as by a Python started in one
        folder = Path(__file__).parents[2] / "schemas"
    ours = "".join(
        folder.joinpath(name).read_text("utf-8").partition(_IMPORT)[2] for name in _FILES
    )
    main.setup_schema(argparse.Namespace(enable_ext=True), None)
    for version, (name, theirs) in list(process.custom_schemas.items()):
        process.use_custom_schema(version, name, _THEIR_RECORD.sub("", theirs + "\n") + ours)
    supported = process.supportedProcessRequirements
    supported.extend(name for name in CLASSES if name not in supported)


def reuse_basic_types() -> None:
    """Give cwltool File, Directory and Any from a schema that is loaded already.

    They are the same in every CWL version, and it would load all of v1.0's for them alone.
    """
    if process.SCHEMA_FILE is None and process.SCHEMA_CACHE:
        index: Any = next(iter(process.SCHEMA_CACHE.values()))[3].idx
        process.SCHEMA_ANY = index["https://w3id.org/cwl/salad#Any"]
        process.SCHEMA_DIR = index["https://w3id.org/cwl/cwl#Directory"]
        process.SCHEMA_FILE = index["https://w3id.org/cwl/cwl#File"]


def free_common_words() -> None:
    """Take gpu:Placement's field names out of the loaded vocabularies.

    Schema Salad reserves every field name, and documents have types of their own called `model`.
    """
    for loader, *_ in process.SCHEMA_CACHE.values():
        for name in FIELDS[Kind.PLACEMENT]:
            loader.ctx.pop(name, None)
