"""Random workflows, with faults, kills and a cache, give the outputs that plain cwltool gives."""

import sys

import pytest
from support import BIN, TESTS, javascript


@javascript
@pytest.mark.parametrize("seed", [10, 77, 144])
def test_the_outputs_are_equal(spawn, seed):
    result = spawn(TESTS / "random_workflows.py", BIN, seed, program=sys.executable).result(900)
    assert result.code == 0 and f"seed {seed}: equal" in result.out, result.out
