"""Draws programs of file operations, each of which has only one right outcome.

A step is the name of a method of `steps.Script` and its arguments. A group's last argument is a
list of steps. What is left out is undefined without ssdcache too, or is not promised:

- a mapping is not read beyond the end of its file, nor a copy-on-write one once that has changed;
- a stream drops its buffer once its file has changed, and a child leaves its position alone;
- a stream in C may be a copy, of which only the size is asked;
- another program changes a file only between passes, and not under a copy or a mapping.
"""

import contextlib
import dataclasses
import itertools
import mmap
import random
from typing import NamedTuple

MIB = 1 << 20
GROUPS = ("loader", "sample", "thread", "at_once", "fork")
SMALL_SIZES = (0, 1, 100, 4096, 5000, 70_000, 300_000, MIB + 1, 2 * MIB)
NAMES = (
    "u",
    "v",
    "w",
    "x",
    "y",
    "z",
)  #: the first is used most, and the last is not there at first
SIDES = ("python", "python", "c", "c64")
SPELLINGS = ("absolute", "absolute", "Path", "relative", "dotted")
#: A file that the job has not changed has a time between these, and no other has the same.
FIRST_GIVEN_TIME, LATEST_GIVEN_TIME = 10**9, 15 * 10**8
LARGE_IN_EVERY = 3  #: programs


class Program(NamedTuple):
    sizes: dict[str, int]
    steps: list


@dataclasses.dataclass(eq=False)
class Inode:
    size: int  #: at least: a write at a handle's position may have added to it
    changes: int = 0


@dataclasses.dataclass
class Handle:
    inode: Inode
    mode: str
    is_stream: bool
    is_stdio: bool
    may_be_a_copy: bool
    changes_seen: int
    is_inherited: bool = False

    @property
    def has_a_position(self):
        return not (self.is_stream and self.is_inherited)


class Mapping(NamedTuple):
    inode: Inode
    at: int
    size: int
    access: str
    changes_seen: int

    @property
    def usable(self):
        if self.access == "copy" and self.changes_seen != self.inode.changes:
            return 0
        return min(self.size, self.inode.size - self.at)


def program(seed):
    draw = random.Random(seed)
    sizes = {name: draw.choice(SMALL_SIZES) for name in NAMES[:-1]}
    if seed % LARGE_IN_EVERY == 0:
        sizes[NAMES[0]] = draw.choice((12 * MIB, draw.randint(9 * MIB, 30 * MIB)))
    author = Author(draw, sizes)
    return Program(sizes, [*author.steps(120), *author.ending()])


def flatten(steps, depth=0):
    """Yield a line for each result that the steps give."""
    for kind, *arguments in steps:
        inner = arguments.pop() if kind in GROUPS else []
        yield f"{'    ' * depth}{kind}({', '.join(map(repr, arguments))})"
        yield from flatten(inner, depth + 1)


class Author:
    """Follows which files exist and are open. Each kind of step yields nothing if it cannot be."""

    def __init__(self, draw, sizes):
        self.draw, self.numbers, self.inside = draw, itertools.count(1), []
        self.files = {name: Inode(size) for name, size in sizes.items()}
        self.handles, self.mappings = {}, {}
        # A changed file is left to the source, so in most programs changes are rare.
        change = draw.choice((0.1, 0.3, 1, 2))
        self.weights = {self.open: 8, self.close: 4, self.dup: 2, self.whole: 3, self.stat: 4}
        self.weights |= {self.read: 14, self.pread: 6, self.seek: 7, self.map: 5, self.peek: 8}
        self.weights |= {self.lock: 3, self.at_once: 2, self.pause: 0.5}
        self.weights |= {self.loader: 2, self.fork: 0.7, self.thread: 1, self.outsider: 1.5}
        self.weights |= {self.open_to_write: 2 * change, self.write: 4, self.poke: 2}
        self.weights |= dict.fromkeys((self.truncate, self.rename, self.delete), change / 2)
        self.weights |= {self.touch: change / 4}

    def steps(self, count):
        kinds = self.draw.choices(list(self.weights), list(self.weights.values()), k=count)
        return [step for kind in kinds for step in kind()]

    def ending(self):
        for handle in self.handles:
            yield "pread", self.side(), handle, 0, 100_000
        for name, mapping in self.mappings.items():
            yield "peek", name, 0, max(mapping.usable, 0)
        for name in (*self.handles, *self.mappings):
            yield "close", self.side(), name
        for name in NAMES:
            yield "whole", self.side(), name, "absolute"

    def side(self):
        return self.draw.choice(SIDES)

    def spelling(self, *more):
        return self.draw.choice(SPELLINGS + more)

    def name(self):
        return self.draw.choices(NAMES, (8, 3, 2, 1, 1, 1))[0]

    def any_of(self, held, suits=lambda one: True):
        """Return a list of one of those that suit, or of none."""
        found = [pair for pair in held.items() if suits(pair[1])]
        return self.draw.sample(found, min(1, len(found)))

    def place(self, size):
        """Return an offset, often close to an end or to a round number."""
        anywhere = self.draw.randint(0, size)
        near = self.draw.choice((0, size, anywhere, anywhere & -4096, anywhere & -(4 * MIB)))
        return max(0, near + self.draw.choice((0, 0, -1, 1, -3000)))

    def amount(self, most=5 * MIB):
        return min(most, self.draw.choice((0, 1, 10, 100, 4096, 9000, 70_000, MIB + 7, 5 * MIB)))

    def resize(self, inode, size):
        inode.size, inode.changes = size, inode.changes + 1

    def open(self, mode="rb"):
        side, name, handle = self.side(), self.name(), f"file{next(self.numbers)}"
        if is_stream := self.draw.random() < 0.5:
            buffering = self.draw.choice((-1, -1, 0))
            yield "stream", side, handle, name, self.spelling("link"), mode, buffering
        else:
            yield "open", side, handle, name, self.spelling("link", "dir_fd", "dir_fd"), mode
        if mode in ("w+b", "ab"):
            self.files.setdefault(name, Inode(0))
        if inode := self.files.get(name):
            if mode == "w+b":
                self.resize(inode, 0)
            is_stdio = is_stream and side != "python"
            is_copy = mode == "rb" and (is_stdio or "sample" in self.inside)
            self.handles[handle] = Handle(inode, mode, is_stream, is_stdio, is_copy, inode.changes)

    def open_to_write(self):
        return self.open(self.draw.choice(("r+b", "r+b", "r+b", "ab", "w+b")))

    def close(self):
        held = self.draw.choice((self.handles, self.handles, self.mappings))
        for name, _ in self.any_of(held, lambda one: held is self.mappings or one.has_a_position):
            del held[name]
            yield "close", self.side(), name

    def dup(self):
        for name, handle in self.any_of(self.handles, lambda one: not one.is_stream):
            others = [other for other, one in self.handles.items() if not one.is_stream]
            new = self.draw.choice((f"file{next(self.numbers)}", self.draw.choice(others)))
            self.handles[new] = handle
            yield "dup", self.side(), name, new

    def whole(self):
        yield "whole", self.side(), self.name(), self.spelling("link")

    def stat(self):
        if self.draw.random() < 0.3:
            yield "stat", self.side(), self.name(), self.spelling("link")
        for name, handle in self.any_of(self.handles):
            yield "size" if handle.is_stdio else "fstat", self.side(), name

    def without_old_bytes(self, name, handle):
        if handle.is_stream and handle.changes_seen != handle.inode.changes:
            handle.changes_seen = handle.inode.changes
            yield "drop_buffer", name

    def read(self):
        for name, handle in self.any_of(self.handles, lambda one: one.has_a_position):
            yield from self.without_old_bytes(name, handle)
            kind = self.draw.choice(("read", "read", "read", "readv", "share"))
            sizes = [self.amount(70_000 if kind == "share" else 5 * MIB)]
            yield kind, self.side(), name, *sizes, *[self.amount()] * (kind == "readv")

    def pread(self):
        for name, handle in self.any_of(self.handles):
            yield "pread", self.side(), name, self.place(handle.inode.size), self.amount()

    def seek(self):
        for name, handle in self.any_of(self.handles, lambda one: one.has_a_position):
            yield from self.without_old_bytes(name, handle)
            at = self.place(size := handle.inode.size)
            ways = (at, "start"), (at, "start"), (at - size, "end"), (0, "here"), (-100, "here")
            yield "seek", self.side(), name, *self.draw.choice(ways)

    def map(self):
        for name, handle in self.any_of(self.handles, lambda one: one.inode.size):
            last = handle.inode.size - 1
            at = self.draw.choice((0, min(self.place(last), last) & -mmap.PAGESIZE))
            size = self.draw.choice((last + 1 - at, self.draw.randint(1, last + 1 - at)))
            access = self.draw.choice(("read", "read", "read privately", "copy", "write"))
            mapping = f"mapping{next(self.numbers)}"
            yield "map", self.side(), mapping, name, at, size, access
            if handle.mode != "ab" and (access != "write" or handle.mode != "rb"):
                self.mappings[mapping] = Mapping(
                    inode := handle.inode, at, size, access, inode.changes
                )

    def span(self, mapping, most):
        at = min(self.place(mapping.usable), mapping.usable - 1)
        return at, max(1, self.amount(min(most, mapping.usable - at)))

    def peek(self):
        for name, mapping in self.any_of(self.mappings, lambda one: one.usable > 0):
            yield "peek", name, *self.span(mapping, 5 * MIB)

    def poke(self):
        def suits(mapping):
            return mapping.usable > 0 and mapping.access in ("copy", "write")

        for name, mapping in self.any_of(self.mappings, suits):
            yield "poke", name, *self.span(mapping, 70_000), next(self.numbers)
            if mapping.access == "write":
                yield from self.look_at_change(mapping.inode, mapping.at, mapping.usable)

    def lock(self):
        for name, handle in self.any_of(self.handles):
            kind = self.draw.choice(("shared", "exclusive", "unlock"))
            yield "lock", self.side(), name, self.draw.choice(("flock", "lockf")), kind
            for path, inode in self.files.items():
                if inode is handle.inode and not self.inside:
                    yield "outsider", "locks", path

    def look_at_change(self, inode, at, size):
        """Read the very bytes that changed, through what was open before."""
        inode.changes += 1
        for name, _ in self.any_of(self.handles, lambda one: one.inode is inode):
            yield "pread", self.side(), name, at, size
        for name, mapping in self.any_of(self.mappings, lambda one: one.inode is inode):
            yield "peek", name, 0, max(mapping.usable, 0)

    def write(self):
        by_mistake = self.draw.random() < 0.05
        for name, handle in self.any_of(self.handles, lambda one: (one.mode == "rb") == by_mistake):
            at, size = self.place(handle.inode.size), self.amount(70_000)
            if handle.has_a_position and not by_mistake and self.draw.random() < 0.5:
                yield from self.without_old_bytes(name, handle)
                yield "seek", self.side(), name, at, "start"
                yield "write", self.side(), name, size, next(self.numbers)
            else:
                yield "pwrite", self.side(), name, at, size, next(self.numbers)
            at = handle.inode.size if handle.mode == "ab" else at
            if size and not by_mistake:
                handle.inode.size = max(handle.inode.size, at + size)
            yield from self.look_at_change(handle.inode, at, size)

    def truncate(self):
        if found := self.any_of(self.handles, lambda one: one.mode != "rb"):
            inode = found[0][1].inode
            yield "ftruncate", self.side(), found[0][0], (size := self.place(inode.size))
        else:
            inode = self.files.get(name := self.name(), Inode(0))
            size = self.place(inode.size)
            yield "truncate", self.side(), name, self.spelling("link"), size
        self.resize(inode, size)
        yield from self.look_at_change(inode, max(0, size - 100), 5000)

    def touch(self):
        yield "touch", self.name()

    def rename(self):
        name, new = self.draw.choice(NAMES), self.name()
        yield "rename", self.side(), name, self.spelling(), new
        if name in self.files:
            self.files[new] = self.files.pop(name)

    def delete(self):
        self.files.pop(name := self.draw.choice(NAMES), None)
        yield "delete", self.side(), name, self.spelling()

    def outsider(self):
        for name, inode in self.any_of(self.files, lambda _: not self.inside):
            is_held = any(one.inode is inode for one in self.mappings.values())
            is_held |= any(
                one.inode is inode and one.may_be_a_copy for one in self.handles.values()
            )
            changes = ("overwrite", "overwrite", "replace", "replace", "delete", "locks")
            action = "locks" if is_held else self.draw.choice(changes)
            modified = LATEST_GIVEN_TIME - next(self.numbers)
            if action == "overwrite":
                at, size = self.place(inode.size), 1 + self.amount(9000)
                yield "outsider", action, name, at, size, modified
                inode.size = max(inode.size, at + size)
                yield from self.look_at_change(inode, at, size)
            elif action == "replace":
                self.files[name] = Inode(min(inode.size, 2 * MIB))
                yield "outsider", action, name, self.files[name].size, modified
            else:
                yield "outsider", action, name
                if action == "delete":
                    del self.files[name]

    def pause(self):
        yield ("pause",)

    @contextlib.contextmanager
    def within(self, group, is_a_child=False):
        """What a child opens and closes is its own affair, but the files are shared."""
        before = self.handles, self.mappings
        if is_a_child:
            self.mappings = dict(self.mappings)
            self.handles = {
                name: dataclasses.replace(handle, is_inherited=True)
                for name, handle in self.handles.items()
            }
        self.inside.append(group)
        yield
        self.inside.pop()
        self.handles, self.mappings = before

    def at_once(self):
        kinds = self.draw.choices((self.pread, self.pread, self.peek, self.whole), k=6)
        if steps := [step for kind in kinds for step in kind()]:
            yield "at_once", steps

    def thread(self):
        with self.within("thread"):
            steps = self.steps(6)
        yield "thread", steps

    def fork(self):
        if "fork" not in self.inside:
            with self.within("fork", is_a_child=True):
                steps = self.steps(10)
            yield "fork", steps

    def sample(self):
        with self.within("sample"):
            return "sample", [*self.open(), *self.steps(8)]

    def loader(self):
        if not self.inside:
            workers = self.draw.choice((0, 0, 1))
            with self.within("loader", is_a_child=bool(workers)):
                samples = [self.sample() for _ in range(self.draw.randint(1, 5))]
            yield "loader", workers, samples
