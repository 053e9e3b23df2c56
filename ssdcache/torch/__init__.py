"""ssdcache for PyTorch: a dataset, a sampler and a loader that fetch ahead."""

from ssdcache.torch._folder import ImageFolder
from ssdcache.torch._loader import DataLoader
from ssdcache.torch._sampler import DistributedSampler

__all__ = ["DataLoader", "DistributedSampler", "ImageFolder"]
