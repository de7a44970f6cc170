"""Reading CWL's own schemas with libyaml, which saves nearly a third of a run's start.

Schema Salad's parser is written in Python, and keeps line numbers and YAML 1.2's rules. Users'
documents need those, and still get them. The schemas that come with cwltool need neither.
"""

from collections.abc import Collection, Iterator
from typing import Any

import yaml
from cwltool import process
from ruamel.yaml import YAML
from schema_salad import utils
from schema_salad.schema import load_schema
from schema_salad.sourceline import cmap

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML can be built without libyaml


class _QuickYaml(YAML):
    def load(self, stream: Any) -> Any:
        return cmap(yaml.load(stream, _LOADER))

    def load_all(self, stream: Any) -> Iterator[Any]:
        return map(cmap, yaml.load_all(stream, _LOADER))


def parse_quickly(names: Collection[str]) -> None:
    """Have cwltool load the schemas of these names, and what they import, with libyaml."""

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        vars(utils)["YAML"] = _QuickYaml if name in names else YAML
        try:
            return load_schema(name, *args, **kwargs)
        finally:
            vars(utils)["YAML"] = YAML

    vars(process)["load_schema"] = load
