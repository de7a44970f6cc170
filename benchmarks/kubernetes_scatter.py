"""A 40-step scatter on the tests' real Kubernetes cluster, beside 40 bare Jobs. Needs root.

A bare Job asks for one GPU and runs `true`. Both sides are timed until the last pod has gone. The
quota is lifted, because Kubernetes alone would wait for up to a minute after each refusal.
"""

import json
import os
import subprocess
import time
from statistics import median

from harness import GPU, OURS, engine, scatter, scratch, show, timed

STEPS, ROUNDS = 40, 7
IMAGE = "localhost/cwl-test:1"


def kubectl(*argv, content=None):
    done = subprocess.run(["kubectl", *argv], input=content, capture_output=True, text=True)
    done.check_returncode()
    return done.stdout


def bare():
    """Return the seconds until all the Jobs have ended, and until they are deleted."""
    container = {"name": "step", "image": IMAGE, "args": ["true"]}
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "containers": [container | {"resources": {"limits": {"nvidia.com/gpu": 1}}}],
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"generateName": "bare-"}}
    job["spec"] = {"backoffLimit": 0, "template": {"spec": pod}}
    jobs = json.dumps({"apiVersion": "v1", "kind": "List", "items": [job] * STEPS})
    began = time.perf_counter()
    kubectl("create", "--validate=false", "-f", "-", content=jobs)
    watch = ["kubectl", "get", "pods", "--watch", "--no-headers", "-o"]
    columns = "custom-columns=NAME:.metadata.name,PHASE:.status.phase"
    with subprocess.Popen([*watch, columns], stdout=subprocess.PIPE, text=True) as events:
        finished = set()
        while len(finished) < STEPS:
            name, phase = events.stdout.readline().split()
            assert phase != "Failed", name
            finished |= {name} if phase == "Succeeded" else set()
        events.terminate()
    ended = time.perf_counter() - began
    kubectl("delete", "jobs", "--all", "--wait=false")
    while kubectl("get", "pods", "-o", "name"):
        time.sleep(0.2)
    return ended, time.perf_counter() - began


if __name__ == "__main__":
    with scratch(), engine("kubernetes.sh"):
        kubectl("--kubeconfig", os.environ["K8S_ADMIN"], "delete", "quota", "lab")
        work = os.environ["K8S_WORK"]
        files = scatter("gpu", range(STEPS), ["true"], {"cwltool:CUDARequirement": GPU})
        options = ["--backend", "kubernetes", "--k8s-claim", f"work:{work}", "--parallel"]
        options += ["--tmpdir-prefix", f"{work}/tmp/", "--default-container", IMAGE]
        rounds = [(*bare(), timed(*OURS, *options, *files).seconds) for _ in range(ROUNDS)]
        ended, deleted, mine = map(median, zip(*rounds, strict=True))
        show("rounds (ended, deleted, ours)", [[round(n, 1) for n in each] for each in rounds])
        show(f"{STEPS} steps", f"{mine:.1f} s against {deleted:.1f} s: {mine / deleted:.2f}")
        show("against bare Jobs that are left behind", f"{ended:.1f} s: {mine / ended:.2f}")
