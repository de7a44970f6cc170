"""The options for Kubernetes. Every command loads this module, so it imports little."""

import os
import re

from cwl_cuda.base.options import Option

_NAME = r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?"


def claim_folders(text: str | None) -> dict[str, str]:
    """Read NAME:DIR from each line, or after each comma. Return the folders by their claims."""
    folders = {}
    for item in filter(str.strip, re.split(rf"\n|,(?=\s*{_NAME}:)", text or "")):
        name, _, folder = (part.strip() for part in item.partition(":"))
        if not (re.fullmatch(_NAME, name) and folder):
            raise ValueError(
                f"{item!r} is not of the form NAME:DIR. Give the name of a PersistentVolumeClaim "
                "and the folder where this host sees it, as in work:/mnt/work."
            )
        folders[name] = os.path.abspath(os.path.expanduser(folder))
    return folders


def _claims(text: str) -> str:
    return "\n".join(f"{name}:{folder}" for name, folder in claim_folders(text).items())


def _namespace(text: str) -> str:
    if not re.fullmatch(_NAME, name := text.strip()):
        raise ValueError(f"{text!r} is not the name of a namespace.")
    return name


OPTIONS = {
    "k8s_claim": Option(
        _claims,
        "NAME:DIR",
        "A shared PersistentVolumeClaim, and where this host sees it. May be repeated.",
        repeats=True,
    ),
    "k8s_namespace": Option(_namespace, "NAME", "The namespace. Default: the context's."),
    "k8s_template": Option(str, "FILE", "A pod template to merge into each Job.", is_path=True),
}
