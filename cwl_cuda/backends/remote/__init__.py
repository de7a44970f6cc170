"""What any cluster needs: handing steps to nodes, and following, cancelling and adopting jobs.

The runner writes each step to a folder that the nodes share. A node runs the step, and writes the
outcome to the same folder.

- `handover` is the base of back ends that work so. `stepfile` and `spool` define the files.
- `batch` adds a job for each step. It needs only a `Cluster`, which `cluster` defines.
- `submitter` submits each job exactly once, and `tracker` follows them all with one poll.
- `leftovers` finds the jobs of killed runs, and cancels those that cannot be adopted.
"""
