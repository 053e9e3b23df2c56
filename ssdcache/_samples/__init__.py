"""Datasets inside the core: which samples there are, and the Refs of each."""
