"""Where the bytes that were read came from, in the words of every report."""

from typing import NamedTuple


class Shares(NamedTuple):
    read: int
    missed: int  #: of those, the ones that were not on the SSD
    from_peers: int  #: of those, the ones that other nodes sent

    def fractions(self) -> tuple[float, float, float]:
        """Return those of the SSD, other nodes and the source."""
        read = max(self.read, self.missed, 1)
        from_peers = min(self.from_peers, self.missed)
        return 1 - self.missed / read, from_peers / read, (self.missed - from_peers) / read

    def describe(self, has_peers: bool) -> str:
        """The three add up to 100, and what rounding leaves over goes to the slower origin."""
        read, from_peers = max(self.read, self.missed, 1), min(self.from_peers, self.missed)
        local = 100 * (read - self.missed) // read
        spared = 100 * (read - self.missed + from_peers) // read
        peers = f"{spared - local}% from other nodes, " * bool(has_peers or from_peers)
        return f"{local}% from the SSD, {peers}{100 - spared}% from the source"
