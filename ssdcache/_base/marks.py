"""The file in which a job marks what it has written, as in _native/hook/hook.h.

It is a Bloom filter with a byte for each slot, one more that says whether any path is marked, and
the watchers' generation. In a job of several nodes, a byte for each of those slots follows, which
says how far the other nodes know of it.
"""

MARKS, WATCHERS = "written", "watchers"  #: names in the job's folder
SLOTS = 1 << 22
GENERATION_AT, OFFERS_AT = SLOTS + 4, SLOTS + 8
SIZE_WITH_OFFERS = 2 * OFFERS_AT
#: A writer sets the first. The node server sets the second once every node that is up has it.
OFFERED, TOLD = 1, 2
