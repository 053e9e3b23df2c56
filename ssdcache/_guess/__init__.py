"""Fetching and checking, in the helper, the neighbours of files that nobody announced.

Samples that miss write their names into a ring in the run's memory. A thread of the helper guesses
from those, and rests while announced files are on their way.
"""
