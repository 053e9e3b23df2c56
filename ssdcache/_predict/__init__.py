"""Learning what a torch loader will read, by running its sampler and dataset on a copy."""
