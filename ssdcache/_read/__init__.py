"""Giving readers their bytes, files and local paths: hits first, and a fetcher for the rest."""
