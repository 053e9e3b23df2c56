"""The node server, by which a job's nodes share their caches. Only the helper imports this.

- Each server leaves a card in the shared folder. Wants wait until all have met, or no new one
  has appeared for some seconds.
- Under an order by homes, the node that reads a sample is its owner.
- A node keeps first what it fetches from the source. A large file's parts have different owners, so
  they lie in packs unless a real file is needed.
- A want names its version, or says how long ago its run and its node's latest pass began. The peer
  serves a copy that was checked since the first, after a pass's check since the second.
- No two nodes can wait for each other. A server asks only the source, and waits only for its own
  fetches and claims. Wants for an owner never share a call or queue with others.
- For an open file, the filler asks for parts by version, or *relays* a small read. A part that the
  source was already sending here is not fetched again by an owner.
- A writer's marks are set on every peer, which moves its mappings back before it answers. No node
  caches a file that changed in the job and in the last 5 s.

At 1,000 nodes, the limit is that every node knows every other: a million connections, a thread and
a digest (2 bytes a key) for each peer, and calls that carry a want or two at ten times the CPU.
Every node's check also reaches the source. Owners within groups of some dozen nodes would cost a
copy a group.
"""
