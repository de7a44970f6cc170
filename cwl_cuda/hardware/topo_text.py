"""Parses pasted `nvidia-smi topo -m` output.

Pasting loses tabs and alignment, so cells are recognized by content and not by position.
"""

import re
from typing import NamedTuple

from cwl_cuda.base.cpulist import parse_cpus
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.links import parse_link
from cwl_cuda.hardware.machine import MAX_GPUS, Gpu, Machine
from cwl_cuda.hardware.matrix import check_matrix

_LINK = r"(?:X|NV[0-9]+|PIX|PXB|PHB|NODE|SYS|SOC)"
_ROW = re.compile(rf"[\s>#]*([A-Za-z][\w.-]{{0,40}})\s+({_LINK}(?:\s*{_LINK})*)(?!\S)(.*)")
_GPU = r"GPU[0-9]{1,9}"
_UNDERLINE = re.compile(r"(?:\x1b|\^\[|\ufffd|\u241b)?\[[0-9;]{0,20}m")
_PASTE_AGAIN = "Paste the whole output of `nvidia-smi topo -m` again."


class _Row(NamedTuple):
    where: str
    links: list[str]
    rest: str


def is_topo_text(text: str) -> bool:
    """Return True if the text is `nvidia-smi topo -m` output and not a machine file."""
    has_table = re.search(rf"{_GPU}\s*(?:{_GPU}|{_LINK}\b|CPU Affinity)", text)
    return bool(has_table) and not re.search(r"""\bgpus["']?\s*:(?:\s|\[)""", text)


def parse_topo_text(text: str, source: str) -> Machine:
    """Read the links, the CPUs and the NUMA nodes. The text says nothing else."""
    lines = _UNDERLINE.sub("", text).split("\n")
    is_header = re.compile(rf"{_GPU}\s*(?:$|{_GPU}|CPU Affinity|[A-Za-z]\w*[0-9]\s*[A-Za-z])")
    start = next(
        (n for n, line in enumerate(lines) if is_header.search(line) and not _ROW.match(line)), None
    )
    if start is None:
        raise CwlCudaError(
            f"{source}:1: the header line (GPU0 GPU1 ...) is missing. {_PASTE_AGAIN}"
        )
    header, header_place = lines[start], f"{source}:{start + 1}"
    names = re.findall(_GPU, header)
    if len(names) > MAX_GPUS:
        raise CwlCudaError(f"{header_place}: past the limit of {MAX_GPUS} GPUs. Describe one host.")
    if len(set(names)) < len(names):
        raise CwlCudaError(f"{header_place}: the header names a GPU twice. {_PASTE_AGAIN}")

    rows = _rows(lines, start, source, names)
    others = sorted((re.escape(name) for name in rows if name not in names), key=len, reverse=True)
    columns = re.findall("|".join([_GPU, *others]), header)
    positions = [columns.index(name) for name in names]
    matrix, gpus = [], []
    for index, name in enumerate(names):
        row = rows[name]
        try:
            if len(row.links) <= positions[-1]:
                raise ValueError(f"the row of {name} is cut off, or has an unknown link.")
            matrix.append([parse_link(row.links[position]) for position in positions])
            cpus, node = _affinity(row.rest, header)
        except ValueError as error:
            raise CwlCudaError(f"{row.where}: {error} {_PASTE_AGAIN}") from None
        gpus.append(Gpu(index=index, uuid=f"GPU-sim-{index}", cpus=cpus, numa_node=node))
    return Machine(gpus=tuple(gpus), links=check_matrix(matrix, [rows[n].where for n in names]))


def _rows(lines: list[str], start: int, source: str, names: list[str]) -> dict[str, _Row]:
    rows: dict[str, _Row] = {}
    last = start + 1
    for number, line in enumerate(lines[start + 1 :], start + 2):
        where = f"{source}:{number}"
        if rows.keys() >= set(names) and re.match(rf"\s*(?:Legend|{_GPU}\s*(?:$|{_GPU}))", line):
            break  # what follows, such as `topo -p2p`, is another table
        if match := _ROW.match(line):
            name, last = match[1], number
            if name in rows or (re.fullmatch(_GPU, name) and name not in names):
                fault = "has two rows" if name in rows else "is not in the header"
                raise CwlCudaError(f"{where}: {name} {fault}. {_PASTE_AGAIN}")
            rows[name] = _Row(where, re.findall(_LINK, match[2]), match[3])
        elif (first := line.split()[:1]) and first[0] in names and first[0] not in rows:
            rows[first[0]] = _Row(where, [], "")
    for name in names:
        if name not in rows:
            raise CwlCudaError(
                f"{source}:{last}: the matrix is cut off: {name} has no row. {_PASTE_AGAIN}"
            )
    return rows


def _affinity(rest: str, header: str) -> tuple[frozenset[int], int | None]:
    """Read the cells after the links: CPU Affinity, NUMA Affinity and GPU NUMA ID."""
    cells = rest.split()
    expected = len(re.findall(r"Affinity|NUMA\s+ID", header))
    if 0 < len(cells) < expected:  # some are blank
        if "\t" in rest:
            cells = [cell.strip() or "N/A" for cell in rest.split("\t")[1:]]
        elif cells[0].isdigit():  # a CPU cell would list several CPUs
            cells.insert(0, "N/A")
    cpus, numa = [*cells, "N/A", "N/A"][:2]
    # In "0,5-11", 0 is the CPUs' node and the rest are GPU memory nodes. "0-1" is ambiguous.
    node = re.fullmatch(r"([0-9]{1,4})(?:,.*)?", numa)
    return parse_cpus("" if cpus == "N/A" else cpus.rstrip(",")), int(node[1]) if node else None
