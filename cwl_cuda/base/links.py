"""Links between GPUs, named as `nvidia-smi topo -m` names them."""

import re

# Nominal GB/s. A better link always has a higher value, so the values also rank the links.
_PCIE = {"SYS": 6, "NODE": 9, "PHB": 10, "PXB": 12, "PIX": 13}
_NVLINK = 25
SELF = "X"


def parse_link(text: str) -> str:
    """Return a link's usual name."""
    name = text.strip().upper()
    if name == "SOC":
        return "SYS"
    if name in _PCIE or name == SELF or re.fullmatch(r"NV[1-9][0-9]?", name):
        return name
    raise ValueError(f"{text!r} is not a link. Use NV1, NV2 and so on, PIX, PXB, PHB, NODE or SYS.")


def parse_link_min(text: str) -> str:
    """Read the weakest link that a step accepts; "nvlink" is any NVLink."""
    try:
        name = "NV1" if text.strip().lower() == "nvlink" else parse_link(text)
    except ValueError:
        name = SELF
    if name == SELF:
        raise ValueError(
            f"{text!r} is not a link. Use nvlink, a width such as NV4, PIX, PXB, PHB, NODE or SYS."
        )
    return name


def is_nvlink(link: str) -> bool:
    """Tell whether the link is NVLink."""
    return link.startswith("NV")


def bandwidth(link: str) -> int:
    """Return the link's nominal GB/s; 0 for a GPU with itself."""
    return _NVLINK * int(link[2:]) if is_nvlink(link) else _PCIE.get(link, 0)
