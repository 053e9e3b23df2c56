"""The soak's data. Each file starts with a number that tells its index and its version."""

import io
import tarfile
import zipfile

from tests.support.files import contents_of, number_in, numbered

COUNT, MEMBERS, TOKENS, SIZE, CLASSES = 2400, 300, 1000, 20_000, 4
CAP = "48M"  #: of the cache


def contents(index, version):
    return contents_of(index + COUNT * version, SIZE)


def identify(found):
    """Return the index and the version that some bytes claim, and whether they are just that."""
    version, index = divmod(number_in(found), COUNT)
    return index, version, found == contents(index, version)


def make(folder):
    numbered(folder / "files", COUNT, SIZE, CLASSES)
    write_archives(folder, 0)
    return folder


def write_archives(folder, version):
    with tarfile.open(folder / ".tar", "w") as tar, zipfile.ZipFile(folder / ".zip", "w") as zip_:
        for index in range(MEMBERS):
            info, data = tarfile.TarInfo(f"c/{index:04}.jpg"), contents(index, version)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
            zip_.writestr(info.name, data, zipfile.ZIP_DEFLATED * (index % 2))
    (folder / ".tokens").write_bytes(b"".join(contents(at, version) for at in range(TOKENS)))
    (folder / ".tokens").rename(folder / "tokens")
    for suffix in (".tar", ".zip"):
        (folder / suffix).rename(folder / f"all{suffix}")
