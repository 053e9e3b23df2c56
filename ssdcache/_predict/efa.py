"""AWS's network adapter, EFA, whose library aborts a process that forks without fork support."""

import ctypes
import os
from pathlib import Path

_ADAPTERS = Path("/sys/class/infiniband")
_FORK_DISABLED = 0  # from ibv_is_fork_initialized; the others are "enabled" and "unneeded"


def forbids_forking() -> bool:
    if not any(driver.resolve().name == "efa" for driver in _ADAPTERS.glob("*/device/driver")):
        return False
    with open("/proc/self/maps", "rb") as maps:
        loaded = {os.fsdecode(line.split(maxsplit=5)[-1].rstrip()) for line in maps}
    fabric, verbs = (
        [path for path in loaded if os.path.basename(path).startswith(name)]
        for name in ("libfabric", "libibverbs")
    )
    return bool(fabric) and not all(map(_supports_forking, verbs))


def _supports_forking(verbs: str) -> bool:
    library = ctypes.CDLL(verbs, os.RTLD_NOLOAD)
    if hasattr(library, "ibv_is_fork_initialized"):  # since rdma-core 35
        return bool(library.ibv_is_fork_initialized() != _FORK_DISABLED)
    library.getenv.restype = ctypes.c_char_p  # NCCL's plugin sets these where os.environ is blind
    is_asked_for = (library.getenv(b"FI_EFA_FORK_SAFE") or b"").lower()
    return is_asked_for in (b"1", b"on", b"yes", b"true") or any(
        library.getenv(name) is not None for name in (b"RDMAV_FORK_SAFE", b"IBV_FORK_SAFE")
    )
