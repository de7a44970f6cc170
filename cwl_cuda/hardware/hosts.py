"""Kinds of host on which drivers and engines act unusually."""

import os


def is_wsl() -> bool:
    """Return True under WSL, where Linux shares the GPUs with Windows through one device."""
    return "microsoft" in os.uname().release.lower() or os.path.exists("/dev/dxg")


def is_jetson() -> bool:
    """Return True on an NVIDIA Jetson board."""
    return os.path.exists("/etc/nv_tegra_release")
