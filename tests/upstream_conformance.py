"""Runs the CWL project's conformance suites through cwl-cuda.

Only the tests that plain cwltool passes on these copies (stock-passes.txt) are run, and each must
pass. The suites are not part of this repository: see CONTRIBUTING.md.

--kubernetes runs v1.2 on the cluster of engines/kubernetes.sh, whose variables must be set. Every
step gets its busybox image, so the tests that need more than that are left out.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VERSIONS = ("v1.0", "v1.1", "v1.2")
MODES = {
    "serial": {},
    "parallel": {"parallel": True},
    "cached": {"parallel": True, "cached": True},
}
BIN = Path(sys.executable).parent


def run_cwltest(argv, suite):
    """Run cwltest, and remove the folders of outputs that it leaves behind."""
    with tempfile.TemporaryDirectory() as scratch:
        env = {**os.environ, "TMPDIR": scratch}
        return subprocess.run(argv, cwd=suite, env=env, capture_output=True, text=True)


def run_on_kubernetes(suite, **options):
    """Run a copy of the suite that is inside the cluster's claim."""
    work = os.environ["K8S_WORK"]
    with tempfile.TemporaryDirectory(dir=work) as top:
        site = {"backend": "kubernetes", "k8s-claim": f"work:{work}"}
        site["steps"] = {"*": {"image": "localhost/cwl-test:1"}}
        Path(top, "site.json").write_text(json.dumps(site))
        runner = [f"--gpu-config={top}/site.json", f"--tmpdir-prefix={top}/tmp/"]
        copy = shutil.copytree(suite, Path(top, "suite"), symlinks=True)
        left_out = (Path(__file__).parent / "engines/beyond-busybox.txt").read_text()
        return run_suite(copy, runner, re.sub("#.*", "", left_out).split(), **options)


def run_suite(
    suite, runner=("--no-container",), left_out=(), *, parallel=False, cached=False, every=1, jobs=2
):
    """Return how many tests ran, whether all passed, and cwltest's words."""
    cwltest = [BIN / "cwltest", "--test", "conformance_tests.yaml"]
    listing = subprocess.run(
        [*cwltest, "-l"], cwd=suite, capture_output=True, text=True, check=True
    ).stdout
    # By number, because cwltest cannot select a suite's first test by name.
    numbers = {name: number for number, name in re.findall(r"^\[(\d+)\] (\S+):", listing, re.M)}
    names = (suite / "stock-passes.txt").read_text().split()
    wanted = [numbers[name] for name in names if name not in left_out][::every]
    options = ["-n", ",".join(wanted), f"-j{jobs}", "--timeout=120", "--tool", BIN / "cwl-cuda"]
    runner = [*runner, *["--parallel"] * parallel]
    with tempfile.TemporaryDirectory() as scratch:
        runner += [f"--cachedir={scratch}/cache"] * cached
        for _ in range(1 + cached):  # the second time, the results come from the cache
            done = run_cwltest([*cwltest, *options, "--", *runner], suite)
            # An unsupported feature leaves the exit code at 0, so read the last line too.
            if done.returncode or "All tests passed" not in done.stderr:
                return len(wanted), False, done.stderr
    return len(wanted), True, done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", type=Path, help="the folder that holds v1.0, v1.1 and v1.2")
    parser.add_argument("-j", "--jobs", type=int, default=2)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--kubernetes", action="store_true")
    args = parser.parse_args()
    failed, run = False, run_on_kubernetes if args.kubernetes else run_suite
    for version in ["v1.2"] if args.kubernetes else VERSIONS:
        for mode in args.modes:
            count, passed, log = run(args.suites / version, jobs=args.jobs, **MODES[mode])
            log = re.sub(r"(?m)^Test \[.*\n+", "", log)
            print(f"{version} {mode}: {count} tests, {'all passed' if passed else log}", flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
