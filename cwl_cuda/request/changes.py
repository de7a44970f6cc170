"""Applying --for-step's values to what a document asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cwl_cuda.base.options import backend_options, spelled
from cwl_cuda.request.model import GpuRequest, Need

_REQUEST_FIELDS = {"vram": "vram_mib", "share": "share", "model": "model"}
_FIELDS_SET_BY = {  # for each key, the fields that it sets, which are then no longer unknown
    "gpus": ("count_min", "count_max"),
    "cores": ("cores_min",),
    "ram": ("ram_min",),
    "time": ("time_limit",),
    **{key: (field,) for key, field in _REQUEST_FIELDS.items()},
}
NEED_A_GPU = frozenset(_REQUEST_FIELDS)


def apply_changes(need: Need, changes: Mapping[str, Any]) -> Need:
    """Return the need with the changes applied."""
    if not changes:
        return need
    fields: dict[str, Any] = {
        "arguments": tuple(
            (key, changes[key]) for key in map(spelled, backend_options()) if key in changes
        )
    }
    for key in changes.keys() & {"cores", "ram"}:
        low, high = getattr(need, f"{key}_min"), getattr(need, f"{key}_max")
        fields[f"{key}_min"] = value = changes[key]
        fields[f"{key}_max"] = max(value, high) if high > low else value
    if "time" in changes:
        fields["time_limit"] = changes["time"] or None
    settled = {field for key in changes for field in _FIELDS_SET_BY.get(key, ())}
    return replace(
        need,
        gpu=_changed_request(need.gpu, changes),
        ram_declared=need.ram_declared or "ram" in changes,
        cores_declared=need.cores_declared or "cores" in changes,
        unknown=need.unknown - settled,
        **fields,
    )


def _changed_request(request: GpuRequest | None, changes: Mapping[str, Any]) -> GpuRequest | None:
    low, high = changes.get("gpus", (0, 0))
    if request is None and not high:
        return None
    request = request or GpuRequest(where="--for-step")
    if "gpus" in changes:
        request = replace(request, count_min=low, count_max=high, required=True)
    return replace(
        request, **{f: changes[key] for key, f in _REQUEST_FIELDS.items() if key in changes}
    )
