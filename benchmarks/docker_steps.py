"""Short steps on a real Docker daemon, one after another, beside plain cwltool. Needs root."""

import json
from pathlib import Path

from harness import GPU, OURS, PLAIN, engine, scatter, scratch, show, timed

STEPS = 20

if __name__ == "__main__":
    with scratch(), engine("docker.sh"):
        Path("machine.json").write_text(json.dumps({"gpus": [{"uuid": "GPU-a", "cpus": "0"}]}))
        docker = {"DockerRequirement": {"dockerImageId": "localhost/cwl-test:1"}}
        files = scatter("gpu", range(STEPS), ["true"], docker | {"cwltool:CUDARequirement": GPU})
        mine = timed(*OURS, "--machine", "machine.json", *files).seconds
        theirs = timed(*PLAIN, *scatter("cpu", range(STEPS), ["true"], docker)).seconds
    show(f"{STEPS} Docker steps", f"{mine:.1f} s against {theirs:.1f} s: {mine / theirs:.2f}")
