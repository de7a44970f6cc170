"""Our own conformance suite, and a fixed sample of the CWL project's."""

from pathlib import Path

import pytest
from support import BIN, TESTS, VERSIONS, javascript, shared
from upstream_conformance import MODES, run_cwltest, run_suite


@pytest.mark.parametrize("version", VERSIONS)
@javascript
def test_our_suite_passes_through_cwltest(version):
    options = ["--test", "conformance_tests.yaml", "--tags", version.replace(".", "_"), "-j2"]
    argv = [BIN / "cwltest", *options, "--tool", "cwl-cuda", "--", "--simulate", "dgx-a100"]
    done = run_cwltest(argv, TESTS / "conformance")
    assert done.returncode == 0 and "All tests passed" in done.stderr, done.stderr
    assert done.stderr.count("Test [") >= 20


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("version", VERSIONS)
@javascript
def test_a_sample_of_the_cwl_projects_suite_passes(version, mode):
    every = {"v1.0": 29, "v1.1": 38, "v1.2": 58}[version] + [*MODES].index(
        mode
    )  # six cases of each
    count, passed, log = run_suite(shared("conformance") / version, every=every, **MODES[mode])
    assert passed and count > 5, log
    # Some of these documents make cwltool look up example.com, which the tests' guard refuses.
    Path("outside-hosts").unlink(missing_ok=True)
