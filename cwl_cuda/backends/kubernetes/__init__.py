"""The back end that runs each attempt as a Kubernetes Job. It builds on `remote`.

No cwl-cuda runs in a pod. The runner stages a step's files in a volume that it shares with the
pods, and takes the step's verdict from the pod's status.

These modules need neither a cluster nor the client library, so `plan` works without them:

- `backend` is the back end, `options` has its options, and `review` refuses what cannot run.
- `manifest` builds a Job. `affinity` says where its pod may run, and `container` what it runs.
- `volumes` maps this host's paths into the claims. `template` reads the user's pod template.

These talk to the cluster, or read its answers:

- `attempts` runs, adopts and releases each attempt.
- `api` sends requests, and `rights` checks what the user may do.
- `cluster` creates, lists and deletes Jobs. `pods` is the run's one watch.
- `follower` waits for one Job, and `logs` copies its output. `verdicts` reads a pod's status.
- `quota` and `nodes` hold what the user can read of the namespace's limits and of the GPUs.
- `checks` is what `doctor` shows.
"""
