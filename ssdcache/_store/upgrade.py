"""Taking over the standalone files of mounts that were stored before versions held the ctime.

Their blocks were read in a way that a fork could spoil, and a part may have been completed from
blocks. Blocks now have other keys, so a marker under its old key shows a part that is in doubt.
"""

from ssdcache._store.blocks import MARKER, block_key
from ssdcache._store.entry import NOTHING, PART_SIZE, Entry, part_key
from ssdcache._store.store import Store


def drop_doubtful_parts(store: Store, key: bytes, whole: Entry) -> None:
    """Have the parts that may be spoiled fetched again. It looks once in each process."""
    if not (whole.is_standalone and whole.has_parts) or whole.pack in store.vetted:
        return
    sparse, numbers = Entry(version=whole.version), range(whole.part_count)
    markers = [block_key(key, sparse, number * PART_SIZE, MARKER) for number in numbers]
    for number, marker, found in zip(numbers, markers, store.index.find_all(markers)[0]):
        if found.is_stored:
            store.reclaimer.forget([part_key(key, whole, number), marker])
    store.vetted.add(whole.pack)


def move_parts(store: Store, key: bytes, whole: Entry, version: int) -> None:
    """Give a file's parts the keys of its new version. The caller then indexes the whole."""
    drop_doubtful_parts(store, key, whole)
    index, upgraded = store.index, whole._replace(version=version)
    for number in range(whole.part_count):
        if (part := index.get(old := part_key(key, whole, number))).is_stored:
            with index.writing():
                index.put(part_key(key, upgraded, number), part.unclaimed())
                index.put(old, NOTHING)
