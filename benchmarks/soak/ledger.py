"""What the soak's processes share: the source's versions, the counts, and a journal."""

import multiprocessing
import time

from benchmarks.soak.source import COUNT

FORK = multiprocessing.get_context("fork")
ARCHIVES = COUNT  #: where their version is, among the files'
#: There too. Each grows when its fault begins and when it ends, so it is odd meanwhile.
SOURCE_ERRORS, OUTAGES = COUNT + 1, COUNT + 2
OUTCOMES = ("reads", "wrong", "excused", "errors")


class Ledger:
    def __init__(self, journal, readers):
        #: The versions that the mount can no longer hide.
        self.settled = FORK.RawArray("q", COUNT + 3)
        self.counts = {outcome: FORK.RawArray("q", readers) for outcome in OUTCOMES}
        self.peer_hits = FORK.RawArray("q", readers)
        self.journal, self._began = journal, time.time_ns()

    def clock(self, time_ns):
        return f"{(time_ns - self._began) / 1e9:.2f}"

    def note(self, text):
        with open(self.journal, "a") as journal:
            journal.write(f"{self.clock(time.time_ns()):>8} {text}\n")


class Pass:
    """One reader's pass, of which no read may be older than what had settled when it began."""

    def __init__(self, ledger, reader, unchecked=lambda: 0):
        """`unchecked` counts what the reader's run has served without the source."""
        self._ledger, self._reader, self._unchecked = ledger, reader, unchecked
        self._began, self._unchecked_before = time.time_ns(), unchecked()
        self.oldest = ledger.settled[:]

    def overlaps(self, fault):
        return bool(self.oldest[fault] % 2 or self._ledger.settled[fault] > self.oldest[fault])

    def judge(self, index, found, *, slot=None, flaw="", explain=str):
        """Count a read of a sample. `found` is what `identify` made of it."""
        (got, version, is_whole), slot = found, index if slot is None else slot
        self._count("reads")
        if not is_whole or got != index:
            flaw = f"are {'' if is_whole else 'not even '}those of sample {got}"
        if not flaw and version >= self.oldest[slot]:
            return
        unchecked = self._unchecked() - self._unchecked_before
        is_excused = not flaw and unchecked and self.overlaps(OUTAGES)
        self._count(
            "excused" if is_excused else "wrong",
            f"the bytes for sample {index} {flaw or 'are stale'}: version {version}, at least "
            f"{self.oldest[slot]} wanted, {self._ledger.settled[slot]} settled; the pass began at "
            f"{self._ledger.clock(self._began)}, with {unchecked:.0f} unchecked. {explain()}",
        )

    def fail(self, error):
        self._count("errors", str(error))

    def _count(self, outcome, why=""):
        self._ledger.counts[outcome][self._reader] += 1
        if why:
            self._ledger.note(f"{outcome.upper()} reader {self._reader}: {why}")
