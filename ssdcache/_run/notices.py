"""Warnings, each logged once in a run, by the trainer: it has the user's log handlers."""

import logging

from ssdcache._base.notices import Notice
from ssdcache._run.memory import RunMemory

log = logging.getLogger("ssdcache")

_NOTICE_BYTES = 1024  # a byte of state, then the text
_RAISED, _SHOWN = 1, 2
_ANY_RAISED = -1  # the region's last byte


class Notices:
    def __init__(self, memory: RunMemory, is_trainer: bool) -> None:
        self._memory, self._is_trainer = memory, is_trainer
        self._bytes = memory.regions["notices"]

    def warn(self, kind: Notice, text: str, urgent: bool = False) -> None:
        """Have the trainer log a warning, or log it here if the job may die before it does."""
        start = kind * _NOTICE_BYTES
        if not self._bytes[start]:
            with self._memory.locked():
                if not self._bytes[start]:
                    encoded = text.encode(errors="backslashreplace")[: _NOTICE_BYTES - 1]
                    self._bytes[start : start + 1 + len(encoded)] = bytes([_RAISED]) + encoded
                    self._bytes[_ANY_RAISED] = 1
        self.show(urgent)

    def show(self, urgent: bool = False) -> None:
        if not ((self._is_trainer or urgent) and self._bytes[_ANY_RAISED]):
            return
        texts = []
        with self._memory.locked():
            self._bytes[_ANY_RAISED] = 0
            for start in range(0, len(Notice) * _NOTICE_BYTES, _NOTICE_BYTES):
                if self._bytes[start] == _RAISED:
                    self._bytes[start] = _SHOWN
                    texts.append(bytes(self._bytes[start + 1 : start + _NOTICE_BYTES]))
        for text in texts:
            log.warning("%s", text.rstrip(b"\0").decode(errors="replace"))
