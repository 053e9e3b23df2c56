"""ssdcache for PyTorch: a dataset, a sampler and a loader that fetch ahead."""

from typing import TYPE_CHECKING, Any

from ssdcache.torch._loader import DataLoader
from ssdcache.torch._sampler import DistributedSampler

if TYPE_CHECKING:
    from ssdcache.torch._folder import ImageFolder

__all__ = ["DataLoader", "DistributedSampler", "ImageFolder"]


def __getattr__(name: str) -> Any:
    if name != "ImageFolder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ssdcache.torch._folder import ImageFolder  # it imports torchvision, which takes seconds

    return ImageFolder
