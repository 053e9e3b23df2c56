"""Which of a pipeline's sources could have their memory handed to the user.

We feed DALI memory that is reused a few steps later, but the user may keep an output for good. DALI
2.4 copies such memory before it leaves the pipeline. DALI 1.53 does not, and operators such as
`reshape` pass it on. Python cannot ask which do, so any might that stays on the CPU.
"""

import re
from typing import Any

from ssdcache.dali import _versions

_DECODER = re.compile("decoders__(Image|Audio|Video)|(Image|Audio)Decoder")


def exposed_operators(pipeline: Any) -> set[str]:
    """Return the names of the operators whose own memory may be that of an output."""
    from nvidia.dali.data_node import DataNode

    exposed: set[str] = set()
    nodes = [] if _versions.installed().copies_fed_outputs else list(pipeline._graph_outputs)
    while nodes:
        node = nodes.pop()
        if isinstance(node, DataNode) and node.device == "cpu" and node.source.name not in exposed:
            exposed.add(node.source.name)
            if not _DECODER.search(node.source._op.schema.Name()):
                nodes += node.source.inputs
    return exposed
