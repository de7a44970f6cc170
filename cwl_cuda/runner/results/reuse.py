"""Using a stored result for a step: checking it, and collecting its outputs."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.runner.cwl.objects import (
    container_of,
    file_objects,
    literal_checksum,
    local_path,
    paths_in,
)
from cwl_cuda.runner.cwl.old_key import left_out
from cwl_cuda.runner.results import links
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.image_ids import LocalImage
from cwl_cuda.runner.results.keying import Keyed
from cwl_cuda.runner.results.manifest import (
    Files,
    Manifest,
    describe_file,
    find_mismatch,
    read_manifest,
    walk,
)
from cwl_cuda.runner.results.store import BusyError, Entry


class UnusableError(ValueError):
    """An entry cannot serve a step. The message says why."""


@dataclass(frozen=True)
class Hit:
    """A result that was found."""

    folder: str
    outputs: Any


def open_entry(cache: Cache, keyed: Keyed, entry: Entry) -> Hit:
    """Return an entry's result. Raise ValueError or OSError if it will not do."""
    manifest = read_manifest(entry.manifest)
    if manifest.key != keyed.key.digest:
        raise UnusableError("the manifest of its result is another job's")
    if not _is_same_image(cache.images.of(keyed.call.image), manifest.image_id, manifest.date):
        raise UnusableError("the image changed")
    folder = str(entry.folder)
    if manifest.old_folder:
        folder = os.path.join(cache.old_root or cache.store.root, manifest.old_folder)
    real = os.path.realpath(folder)
    if mismatch := find_mismatch(real, manifest.files, cache.checksums):
        raise UnusableError(mismatch)
    links.refresh_input_links(
        real,
        manifest.files,
        keyed.digests_by_path,
        lambda path: cache.contents.of(path).digest,
        may_change=not manifest.old_folder,
    )
    outputs = collect(keyed, cache.handouts.path_to(folder), manifest.outdir, manifest.exit_code)
    add_checksums(cache, keyed, outputs)
    return Hit(folder, outputs)


def open_old_entry(cache: Cache, keyed: Keyed, folder: str, date: float) -> Hit:
    """Return the result of an entry in cwltool's layout, as `open_entry` does.

    The entry gets a manifest of ours, kept apart from it, so that later damage shows.
    """
    job, image = keyed.job, cache.images.of(keyed.call.image)
    beyond_cwltool = {
        "the engine's arguments": job.image and job.engine_args,
        "the prologue": job.prologue,
        "the number of MPI processes": job.mpi_processes,
        "the software packages": job.software,
    }
    missing = next((name for name, value in beyond_cwltool.items() if value), None)
    if missing := missing or left_out(keyed.call, job.inputs, job.staged):
        raise UnusableError(f"the old key leaves out {missing}")
    if not _is_same_image(image, None, date):
        raise UnusableError("the image is newer than the old entry")
    real, own = os.path.realpath(folder), cache.handouts.path_to(folder)
    outputs, files = collect(keyed, own, real, 0), describe_folder(cache, keyed, real)
    add_checksums(cache, keyed, outputs)
    delivered = [path for path in map(local_path, file_objects(outputs)) if path]
    for link in (f"{own}/{name}" for name, record in files.items() if record["kind"] == "link"):
        is_inside = container_of(os.path.realpath(link), [os.path.realpath(own)])
        if container_of(link, delivered) and not is_inside:
            raise UnusableError("an output of the old entry links to a file outside it")
    facts = {"date": date, "old_folder": os.path.relpath(folder, cache.old_root)}
    manifest = manifest_of(keyed, image, files=files, exit_code=0, outdir=real, **facts)
    with contextlib.suppress(OSError, CwlCudaError, BusyError):  # a read-only cache has hits too
        entry, lock = cache.store.claim(keyed.key.digest)
        with lock:
            manifest.write(entry.manifest, private=False)
    return Hit(folder, outputs)


def collect(keyed: Keyed, folder: str, seen_as: str, exit_code: int) -> Any:
    """Collect the outputs from a result's folder. `seen_as` is the path that the tool had."""
    if not os.path.exists(os.path.join(folder, "cwl.output.json")):  # it may hold that path
        seen_as = folder
    call = keyed.call
    job = call.tool.preview(call.job_order, call.context, keyed.resources, seen_as)
    if not job.is_success(exit_code):
        raise UnusableError(f"the exit code {exit_code} no longer counts as a success")
    try:
        outputs = job.collect_outputs(folder, exit_code)
    except Exception as error:
        raise UnusableError("its outputs cannot be collected from the result") from error
    for path in (p for p in paths_in(outputs) if container_of(p, [os.path.realpath(folder)])):
        inside = (f"{path}/{name}" for name, _ in walk(path)) if os.path.isdir(path) else ()
        if any(os.path.exists(each) and not os.access(each, os.R_OK) for each in (path, *inside)):
            raise PermissionError
    return outputs


def add_checksums(cache: Cache, keyed: Keyed, outputs: Any) -> None:
    """Give the output files their checksums. cwltool would read every one of them again."""
    for item in file_objects(outputs) if keyed.call.context.compute_checksum is not False else ():
        if item["class"] == "File" and "checksum" not in item:
            if path := local_path(item):
                item.pop("size", None)  # cwltool has it after the checksum
                item["checksum"] = cache.checksums.of(os.path.realpath(path))
                item["size"] = os.path.getsize(path)
            else:
                item.update(literal_checksum(item))


def describe_folder(cache: Cache, keyed: Keyed, folder: str) -> Files:
    """Return the record of every file in a result, for its manifest."""
    files, inputs = {}, keyed.digests_by_path
    for name, status in walk(folder):
        path = os.path.join(folder, name)
        link = links.describe_input_link(path, inputs) if os.path.islink(path) else None
        files[name] = link or describe_file(path, status, cache.checksums)
    return files


def manifest_of(keyed: Keyed, image: LocalImage | None, **facts: Any) -> Manifest:
    """Return the manifest for a step's result."""
    return Manifest(
        tool=keyed.call.tool.place,
        step=keyed.call.name,
        sample=keyed.call.sample,
        key=keyed.key.digest,
        parts=keyed.key.parts,
        image_id=image.id if image else None,
        **facts,
    )


def _is_same_image(image: LocalImage | None, recorded_id: str | None, date: float) -> bool:
    """Tell whether a result may have come from this host's image. Without one, any may."""
    if image is None:
        return True
    return image.id == recorded_id if recorded_id else image.date <= date
