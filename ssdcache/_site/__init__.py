"""What the Slurm hooks and `ssdcache site` both need to serve a node's admin."""
