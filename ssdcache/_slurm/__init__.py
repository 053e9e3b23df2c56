"""The logic behind the hooks in deploy/slurm."""
