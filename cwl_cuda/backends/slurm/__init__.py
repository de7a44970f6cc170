"""The back ends that run steps on a Slurm cluster.

The runner writes each step to a folder that the nodes share. A node runs the step through the local
back end, and writes the outcome to the same folder.

- `remote` has what both back ends share.
- `backend` submits each step as a job. `srun` runs steps inside an existing allocation.
- `stepfile` and `spool` define the files in the folder. `node` is the program that a node runs.
- `jobspec` builds sbatch's options and script. `partitions` and `access` choose a partition.
- `client` calls Slurm's commands, `submitter` submits jobs, and `tracker` polls them.
- `shared` checks that the nodes see the folders. `leftovers` cancels a killed run's jobs.
"""
