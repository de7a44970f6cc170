"""Steps run as Slurm jobs."""
