"""Finding the File and Directory objects in a CWL value."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

from schema_salad.ref_resolver import file_uri, uri_file_path

FileObject = MutableMapping[str, Any]  # a File or a Directory
_NOT_PRINTED = ("path", "nameext", "nameroot", "dirname", "http://commonwl.org/cwltool#generation")


def is_file_object(value: Any) -> bool:
    """Tell whether a value is a File or a Directory."""
    return isinstance(value, Mapping) and value.get("class") in ("File", "Directory")


def is_literal(item: Mapping[str, Any]) -> bool:
    """Tell whether a File or a Directory is given by its contents, and lies nowhere."""
    return str(item.get("location", "_:")).startswith("_:")


def local_path(item: FileObject) -> str | None:
    """Return where a File or a Directory lies on this host; None for a literal or a URL."""
    location = str(item.get("location", ""))
    if location.startswith("file://"):
        return uri_file_path(location)
    return location if os.path.isabs(location) else None


def location_of(path: str) -> str:
    """Return the location of a path on this host."""
    return file_uri(path)


def literal_checksum(item: FileObject) -> dict[str, Any]:
    """Return the checksum and the size of a File literal; nothing for a URL."""
    if "contents" not in item:
        return {}
    data = item["contents"].encode()
    return {"checksum": f"sha1${hashlib.sha1(data).hexdigest()}", "size": len(data)}


def file_objects(value: Any) -> Iterator[FileObject]:
    """Yield every File and Directory, with secondary files and the entries of literal folders."""
    if is_file_object(value):
        yield value
        yield from file_objects(value.get("secondaryFiles"))
        yield from file_objects(value.get("listing") if is_literal(value) else None)
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from file_objects(item)


def paths_in(value: Any) -> set[str]:
    """Return the real paths of the files and folders in a value."""
    return {os.path.realpath(path) for path in map(local_path, file_objects(value)) if path}


def container_of(path: str, places: Collection[str]) -> str | None:
    """Return the one of these places that is the path, or else the nearest that holds it."""
    while path not in places:
        path, name = os.path.split(path)
        if not name:
            return None
    return path


def as_printed(value: Any) -> Any:
    """Return an output value as cwltool prints it: with paths, and without its working notes."""
    if isinstance(value, list):
        return list(map(as_printed, value))
    if not isinstance(value, Mapping):
        return value
    hidden = _NOT_PRINTED if is_file_object(value) else ()
    printed = {key: as_printed(item) for key, item in value.items() if key not in hidden}
    return printed | {"path": path} if hidden and (path := local_path(printed)) else printed
