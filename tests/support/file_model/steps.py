"""A script that knows nothing of ssdcache: `steps.py ROOT WORK`.

It performs WORK/programs.json, each program in its own folder of ROOT. For each step it prints a
line of results: one for the step, and one for each step inside it.
"""

import faulthandler
import fcntl
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import data
from xxhash import xxh3_64_hexdigest

from tests.support.file_model import outsider, sides
from tests.support.file_model.programs import GROUPS, LATEST_GIVEN_TIME

HUNG_AFTER = 60  #: seconds in one step
FLAGS = {
    "rb": os.O_RDONLY,
    "r+b": os.O_RDWR,
    "w+b": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "ab": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}
WHENCE = {"start": os.SEEK_SET, "here": os.SEEK_CUR, "end": os.SEEK_END}
LOCKS = {"shared": fcntl.LOCK_SH, "exclusive": fcntl.LOCK_EX, "unlock": fcntl.LOCK_UN}


def digest(contents):
    return f"{len(contents)} bytes, {xxh3_64_hexdigest(contents)}"


def noise(size, seed):
    return random.Random(seed).randbytes(size)


class Samples(data.Dataset):
    def __init__(self, script, steps):
        self.script, self.steps = script, steps

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, index):
        return self.script.perform(self.steps[index])


class Script:
    """Has a method for each kind of step. `held` has the open descriptors, streams and mappings."""

    def __init__(self, folder, all_sides, other_program):
        self.folder, self.sides, self.other_program = folder, all_sides, other_program
        self.held, self.folder_descriptor = {}, os.open(folder, os.O_DIRECTORY)

    def perform(self, step):
        kind, *arguments = step
        if kind in GROUPS:
            return [None, *getattr(self, kind)(*arguments)]
        try:
            return [getattr(self, kind)(*(self.sides.get(one, one) for one in arguments))]
        except (OSError, ValueError, KeyError) as error:  # the last, after a step that went wrong
            return [f"{type(error).__name__} {getattr(error, 'errno', '')}"]

    def sample(self, steps):
        return [result for step in steps for result in self.perform(step)]

    def loader(self, workers, samples):
        loader = data.DataLoader(Samples(self, samples), None, num_workers=workers)
        return [result for results in loader for result in results]

    def thread(self, steps):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.sample, steps).result()

    def at_once(self, steps):
        def perform(step):
            start.wait()
            return self.perform(step)[0]

        start = threading.Barrier(len(steps))
        with ThreadPoolExecutor(len(steps)) as pool:
            return list(pool.map(perform, steps))

    def fork(self, steps):
        answer, to_parent = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(to_parent, json.dumps(self.sample(steps)).encode())
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        os.write(to_parent, b" ")
        results = os.read(answer, 1 << 16).strip()
        os.close(answer), os.close(to_parent)
        return json.loads(results) if results else [f"the child ended with status {status}"]

    def path(self, name, spelling="absolute"):
        return {
            "absolute": f"{self.folder}/{name}",
            "Path": self.folder / name,
            "dotted": f"{self.folder}/links/..//{name}",
            "link": f"{self.folder}/links/{name}",
        }.get(spelling, name)

    def descriptor(self, handle):
        file = self.held[handle]
        return file if isinstance(file, int) else file.fileno()

    def open(self, side, handle, name, spelling, mode):
        folder = self.folder_descriptor if spelling == "dir_fd" else None
        self.held[handle] = side.open(self.path(name, spelling), FLAGS[mode], folder)

    def stream(self, side, handle, name, spelling, mode, buffering):
        self.held[handle] = side.stream(self.path(name, spelling), mode, buffering)

    def dup(self, side, handle, new):
        if new in self.held:
            side.dup2(self.held[handle], self.held[new])
        else:
            self.held[new] = side.dup(self.held[handle])

    def close(self, side, handle):
        file = self.held.pop(handle)
        side.close(file) if isinstance(file, int) else file.close()

    def whole(self, side, name, spelling):
        path = self.path(name, spelling)
        if isinstance(side, sides.Python):
            return digest(Path(path).read_bytes())
        descriptor = side.open(path, os.O_RDONLY)
        contents = b"".join(iter(lambda: side.read(descriptor, 1 << 20), b""))
        side.close(descriptor)
        return digest(contents)

    def read(self, side, handle, size):
        file = self.held[handle]
        return digest(side.read(file, size) if isinstance(file, int) else file.read(size))

    def readv(self, side, handle, *sizes):
        file, buffers = self.held[handle], list(map(bytearray, sizes))
        got = side.readv(file, buffers) if isinstance(file, int) else [*map(file.readinto, buffers)]
        return [got, *map(digest, buffers)]

    def pread(self, side, handle, at, size):
        return digest(side.pread(self.descriptor(handle), size, at))

    def share(self, side, handle, size):
        """Threads read on from one position, and each stretch goes to one of them."""
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda _: self.read(side, handle, size), range(24))
        return digest("".join(sorted(found)).encode())

    def seek(self, side, handle, by, whence):
        file, to = self.held[handle], (by, WHENCE[whence])
        return side.lseek(file, *to) if isinstance(file, int) else file.seek(*to)

    def drop_buffer(self, handle):
        file = self.held[handle]
        position = file.tell()
        file.flush(), file.seek(0, os.SEEK_END), file.flush(), file.seek(position)

    def map(self, side, mapping, handle, at, size, access):
        self.held[mapping] = side.map(self.descriptor(handle), at, size, access)

    def peek(self, mapping, at, size):
        return digest(self.held[mapping][at : at + size])

    def poke(self, mapping, at, size, seed):
        self.held[mapping][at : at + size] = noise(size, seed)

    def lock(self, side, handle, call, kind):
        getattr(side, call)(self.descriptor(handle), LOCKS[kind] | fcntl.LOCK_NB)

    def describe(self, found):
        modified = int(found.st_mtime) if found.st_mtime <= LATEST_GIVEN_TIME else "in this job"
        names = [
            path.name for path in self.folder.iterdir() if os.path.samestat(found, path.stat())
        ]
        return [found.st_size, oct(found.st_mode), found.st_nlink, modified, names]

    def stat(self, side, name, spelling):
        return self.describe(side.stat(self.path(name, spelling)))

    def fstat(self, side, handle):
        return self.describe(side.fstat(self.descriptor(handle)))

    def size(self, side, handle):
        return side.fstat(self.descriptor(handle)).st_size

    def write(self, side, handle, size, seed):
        if isinstance(file := self.held[handle], int):
            return side.write(file, noise(size, seed))
        return file.write(noise(size, seed)), file.flush()

    def pwrite(self, side, handle, at, size, seed):
        return side.pwrite(self.descriptor(handle), noise(size, seed), at)

    def ftruncate(self, side, handle, size):
        side.ftruncate(self.descriptor(handle), size)

    def truncate(self, side, name, spelling, size):
        side.truncate(self.path(name, spelling), size)

    def touch(self, name):
        os.utime(self.path(name))

    def rename(self, side, name, spelling, new):
        side.rename(self.path(name, spelling), self.path(new, spelling))

    def delete(self, side, name, spelling):
        side.unlink(self.path(name, spelling))

    def outsider(self, action, name, *more):
        request = json.dumps([action, self.path(name), *more])
        print(request, file=self.other_program.stdin, flush=True)
        return json.loads(self.other_program.stdout.readline())

    def pause(self):
        """Leave time for what goes on in the background. No result depends on it."""
        time.sleep(0.03)


def main(root, work):
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    all_sides, pipes = sides.load(work), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-I", "-S", outsider.__file__]  # which `run` does not enter
    other_program = subprocess.Popen(command, text=True, **pipes)
    try:
        for name, steps in json.loads((work / "programs.json").read_text()).items():
            os.chdir(root / name)
            script = Script(root / name, all_sides, other_program)
            for step in steps:
                signal.alarm(HUNG_AFTER)
                print(json.dumps(script.perform(step)), flush=True)
            os.close(script.folder_descriptor)
        signal.alarm(0)
    finally:
        other_program.kill()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
