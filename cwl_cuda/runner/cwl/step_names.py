"""The names of a run's steps. A name means the same step in every run.

It is `SAMPLE/STEP_POSITION`, without the parts that do not apply: `align`, `align_2`, `S1/align`.
Nested scatters each add a position, as in `align_2_1`. If steps in different subworkflows have the
same name, each is called by its whole path.
"""

from collections import Counter
from collections.abc import Collection

from cwl_cuda.runner.cwl.lineage import Lineage


class StepNames:
    """Hands out the names. `places` are the tools' paths, as `plan` shows them."""

    def __init__(self, places: Collection[str]) -> None:
        short = {place: place.rpartition("/")[2] for place in places}
        counts = Counter(short.values())
        self.stems = {place: name if counts[name] == 1 else place for place, name in short.items()}
        self._declared = set(self.stems.values())
        self._used: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def new(self, place: str, given: str | None, lineage: Lineage) -> str:
        """Return the name for a step. `given` is cwltool's, which a calling program can choose."""
        stem = self.stems.get(place, place)
        stem = stem if "/" in stem else given or stem
        name = numbered(stem, lineage.positions)
        if name != stem and name in self._declared:  # a step is really called `align_2`
            name += "_"
        name = base = in_sample(name, lineage)
        while name in self._used:
            self._repeats[base] += 1
            name = f"{base}.{self._repeats[base] + 1}"
        self._used.add(name)
        return name


def numbered(stem: str, positions: tuple[int, ...]) -> str:
    """Return a name with its positions. As in cwltool, a plain scatter's first has none."""
    return stem if positions == (1,) else "_".join([stem, *map(str, positions)])


def in_sample(name: str, lineage: Lineage) -> str:
    """Return a name with its sample."""
    return "/".join(filter(None, [lineage.sample, name]))
