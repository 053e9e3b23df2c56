"""A seccomp filter that keeps a process, and its C libraries, from changing anything outside it.

It guards against accidents only.
"""

import ctypes
import errno
import fcntl
import os
import struct

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _ANSWER = 0x20, 0x15, 0x45, 0x06
_ALLOW, _RETURN_ERRNO = 0x7FFF0000, 0x00050000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW, fcntl.F_SETLEASE)

# A call's numbers are those on these machines. None stands for a call that one lacks.
_MACHINES = ("x86_64", "aarch64")
_FCNTL = (72, 25)
_OPENS = {(2, None): 1, (257, 56): 2}  # open and openat, with the argument that holds their flags
_FAILING = {
    "creat": (85, None),
    "openat2": (437, 437),
    "execve": (59, 221),
    "execveat": (322, 281),
    "connect": (42, 203),
    "bind": (49, 200),
    "mknod": (133, None),
    "mknodat": (259, 33),
}
#: These only seem to succeed.
_PRETENDED = {
    "flock": (73, 32),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "kill": (62, 129),
    "truncate": (76, 45),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "link": (86, None),
    "linkat": (265, 37),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
}

Instruction = tuple[int, int, int, int]  # what to do, how many to skip if true and if false, value


def forbid_changes() -> None:
    program = _program(_MACHINES.index(os.uname().machine))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def _program(machine: int) -> list[Instruction]:
    allow = (_ANSWER, 0, 0, _ALLOW)
    rules: dict[int | None, list[Instruction]] = {}
    for numbers, flags in _OPENS.items():
        refuse = [(_IF_ANY_BIT, 0, 1, _WRITING), _answer(errno.EROFS)]
        rules[numbers[machine]] = [_argument(flags), *refuse, allow]
    locks = [one for command in _LOCKING for one in _when(command, [_answer(0)])]
    rules[_FCNTL[machine]] = [_argument(1), *locks, allow]
    for calls, code in ((_FAILING, errno.EPERM), (_PRETENDED, 0)):
        rules |= {numbers[machine]: [_answer(code)] for numbers in calls.values()}
    checks = [one for call, rule in rules.items() if call is not None for one in _when(call, rule)]
    return [(_LOAD, 0, 0, 0), *checks, allow]


def _when(value: int, then: list[Instruction]) -> list[Instruction]:
    return [(_IF_EQUAL, 0, len(then), value), *then]


def _argument(place: int) -> Instruction:
    return _LOAD, 0, 0, 16 + 8 * place


def _answer(code: int) -> Instruction:
    return _ANSWER, 0, 0, _RETURN_ERRNO | code


def _prctl(*arguments: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "prctl failed")
