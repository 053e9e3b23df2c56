"""Finding the members of an archive of any kind."""

from ssdcache._source.archives import tar, zip
from ssdcache._source.archives.headers import BLOCK
from ssdcache._source.archives.members import ArchiveError, ArchiveFile, Members


def scan(file: ArchiveFile, doubted: zip.Doubted | None = None) -> Members:
    head = file.read(0, min(BLOCK, file.size)) if file.size else b""
    if tar.is_tar(head):
        return tar.scan(file)
    if tar.is_compressed(head):
        raise ArchiveError(
            "A compressed tar cannot be read by range. Decompress it once (gunzip, unxz, "
            "zstd -d), and use the plain .tar"
        )
    return zip.scan(file, head, doubted)
