"""Our own conformance suite on a real cluster, and a fixed sample of CWL v1.2's."""

from pathlib import Path

import pytest
from support import BIN, EXAMPLES, TESTS, javascript, shared
from upstream_conformance import run_cwltest, run_on_kubernetes

pytestmark = [pytest.mark.engine("kubernetes"), javascript]


def test_our_suite_passes_but_for_the_gpus_of_peers(k8s):
    """The menu lets a run refuse what no node has. Without it, the run waits for an autoscaler."""
    peers, ranges = (
        ",".join(f"v1_{minor}_{name}" for minor in range(3)) for name in ("peers_visible", "range")
    )
    runner = [*k8s.claim, *k8s.image, f"--tmpdir-prefix={k8s.folder}/"]
    runner += ["--instance-types", EXAMPLES / "kubernetes/menu.yml"]
    # A range asks for the whole quota, which is never free while other cases run beside it.
    for count, options in ((72, ["-S", f"{peers},{ranges}", "-j3"]), (3, ["-s", ranges, "-j1"])):
        argv = [BIN / "cwltest", "--test", "conformance_tests.yaml", *options, "--tool", "cwl-cuda"]
        done = run_cwltest([*argv, "--", *runner], TESTS / "conformance")
        assert done.returncode == 0 and "All tests passed" in done.stderr, done.stderr
        assert done.stderr.count("Test [") == count


def test_a_sample_of_the_cwl_projects_suite_passes(k8s):
    suite = shared("conformance") / "v1.2"
    count, passed, log = run_on_kubernetes(suite, parallel=True, every=25, jobs=3)
    assert passed and count > 10, log
    # Some of these documents make cwltool look up example.com, which the tests' guard refuses.
    Path("outside-hosts").unlink(missing_ok=True)
