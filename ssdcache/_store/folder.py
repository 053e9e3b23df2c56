"""The private folder that holds one user's cache."""

import contextlib
import os
import stat

from ssdcache._base.container import host_uid
from ssdcache._base.notices import Notice, Warn
from ssdcache._store import layout
from ssdcache._store.descriptors import Fixed


class ForeignFolderError(PermissionError):
    """The cache folder's name is taken by something that is not this user's own folder."""


def folder_path(directory: str) -> str:
    """Return the user's folder, which is the same inside and outside a container.

    The first release named it by the uid inside, so a folder of ours by that name stays in use.
    """
    uids = (os.geteuid(), host_uid(), 0)
    paths = {uid: os.path.join(directory, layout.user_folder(uid)) for uid in uids}
    return next(filter(_is_ours, paths.values()), paths[host_uid()])


def _is_ours(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


class CacheFolder:
    """All access goes through one checked descriptor, so nobody can swap the folder for theirs.

    While the folder cannot be opened that descriptor is /dev/null, and every path in it fails.
    """

    def __init__(self, directory: str, warn: Warn) -> None:
        self.path = folder_path(directory)
        self._warn = warn
        self._file = Fixed()
        self._base = f"/proc/self/fd/{self._file.descriptor}"
        self.open()

    def at(self, name: str) -> str:
        return f"{self._base}/{name}"

    def names(self, subfolder: str) -> list[str]:
        """Return the files in a subfolder, named as `layout` names them."""
        try:
            return [f"{subfolder}/{name}" for name in os.listdir(self.at(subfolder))]
        except OSError:
            return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.at(name))

    def open(self) -> None:
        """Open the folder, making whatever is missing of it."""
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            self._file.take(self._own(os.open(self.path, os.O_PATH | os.O_NOFOLLOW)))
            if os.stat(self._base).st_mode & 0o077:
                os.chmod(self._base, 0o700)
            for name in layout.SUBFOLDERS:
                os.makedirs(self.at(name), 0o700, exist_ok=True)
        except ForeignFolderError:
            raise
        except OSError as error:
            self.unwritable(error)

    def _own(self, descriptor: int) -> int:
        status = os.fstat(descriptor)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            os.close(descriptor)
            raise ForeignFolderError(
                f"{self.path} is not a folder that you own (its owner is uid {status.st_uid}), so "
                "its contents cannot be trusted. Choose another cache directory."
            )
        return descriptor

    def unwritable(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError) and os.path.isdir(self._base):
            return self.damaged("its files were deleted")
        self._warn(
            Notice.UNWRITABLE,
            f"Cannot write to the cache in {self.path}: {error.strerror or error}. "
            "Reading from the source until that is mended.",
        )

    def damaged(self, what: str) -> None:
        self._warn(
            Notice.DAMAGE,
            f"The cache in {self.path} is damaged: {what}. What was lost is being fetched again.",
        )
