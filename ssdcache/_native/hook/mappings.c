/* A mapping starts on the source, and its parts move to the cache's copy as that gets them. */
#include "mappings.h"

enum { CHECKED_AT_ONCE = 256 * MIB, RUNS_AT_ONCE = 64, OWN_FILE_FROM = 64 << 10 };
/* Counting a mapping's pages as it ends may take this many parts, and more the longer it lived. */
enum { ALWAYS_SCANNED = 8, SCANNED_FOR_A_MS = 2 };

pthread_mutex_t mappings_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
Mapping *mappings[MOST_MAPPINGS];
_Atomic int mapping_count;
static int is_locked_for_fork;

static int lock(void) {
    if (!take(&mappings_lock)) return 0;
    forget_regions();
    return 1;
}

static void unlock_and_free(Mapping *dropped) {
    pthread_mutex_unlock(&mappings_lock);
    for (Mapping *next; dropped; dropped = next) {
        next = dropped->next;
        if (dropped->anchor) munmap(dropped->anchor, dropped->size);
        copied_bytes -= dropped->copied;
        let_go(dropped->file);
        free(dropped);
    }
}

int may_move(const File *file) {
    return !is_path_marked(file->path) && !is_inode_marked(WRITTEN, file->device, file->inode) &&
           !is_changed_elsewhere(file) && !is_rewritten_elsewhere(file);
}

static int overlay(Mapping *mapping, int local, int64_t from, int64_t to) {
    int64_t start = MOST((mapping->first + from) * PART_SIZE, mapping->offset);
    int64_t stop = LEAST((mapping->first + to) * PART_SIZE, mapping->offset + mapping->size);
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE;
    char *at = mapping->at + (start - mapping->offset);
    if (mmap(at, stop - start, mapping->protection, flags, local, start) != at) return 0;
    for (Stretch *stretch = &mapping->stretches[from]; from < to; from++, stretch++, mapping->moved++)
        *stretch = (Stretch){.pages_before = stretch->pages, .is_moved = 1};
    return 1;
}

static int is_due(const Mapping *mapping, int64_t place) {
    return !mapping->stretches[place].is_moved && mapping->file->parts[mapping->first + place].is_checked;
}

/* Move the parts that `open_checked` has passed. A new mapping is not yet in the script's hands. */
void move(const Setup *in, Mapping *mapping, int local, int is_new) {
    struct stat status;
    if (fstat(local, &status) || (mapping->moved && mapping->local_inode != status.st_ino)) return;
    mapping->local_inode = status.st_ino;
    for (int64_t from = 0, runs = 0, to; from < mapping->count && runs < RUNS_AT_ONCE; from = to + 1) {
        for (to = from; to < mapping->count && is_due(mapping, to);) to++;
        if (to == from) continue;
        if (!is_new && !runs && !(mapping->is_movable = is_intact(mapping, 1))) return;
        if (!is_new) scan(in, mapping, from, to - from, 1 + (to - from) / RUNS_AT_ONCE);
        if (!overlay(mapping, local, from, to)) return;
        runs++;
    }
}

void move_back(Mapping *mapping) {
    int is_due = mapping->moved && mapping->protection == PROT_READ && is_intact(mapping, 0), source;
    mapping->is_movable = 0, mapping->is_given_back = 1;
    if (!is_due) return;
    if (mapping->anchor) {
        int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        if (mremap(mapping->anchor, mapping->size, mapping->size, flags, mapping->at) != mapping->at)
            return;
        mapping->anchor = NULL;
    } else {
        if (mapping->file->holding == SOURCE || (source = open_same_version(mapping->file)) < 0) return;
        mmap(mapping->at, mapping->size, PROT_READ, MAP_FIXED | MAP_SHARED, source, mapping->offset);
        close(source);
    }
    memset(mapping->stretches, 0, mapping->count * sizeof(Stretch));
    mapping->moved = 0;
}

void move_back_marked(void) {
    for (int place = 0; place < mapping_count; place++) {
        Mapping *mapping = mappings[place];
        const File *file = mapping->file;
        if (mapping->is_given_back) continue;
        if (file->holding == SOURCE
                ? is_inode_marked(WRITTEN, file->device, file->inode) || is_rewritten_elsewhere(file)
                : is_outdated(file))
            move_back(mapping);
    }
}

void move_back_written(void) {
    if (!mapping_count || !lock()) return;
    move_back_marked();
    unlock_and_free(NULL);
}

static void count_last(Mapping *mapping) {
    const Setup *in = setup;
    int64_t most = ALWAYS_SCANNED + MOST(0, now() - mapping->made_at) / MS * SCANNED_FOR_A_MS;
    int64_t step = (mapping->count + most - 1) / most, from = mapping->made_at / 1000 % step;
    if (in && scan(in, mapping, from, mapping->count, step) && !is_dry_run) board[BUSY_AT] = now();
}

static int first_past(const char *at) {
    int low = 0;
    for (int high = mapping_count; low < high;) {
        int middle = (low + high) / 2;
        if (mappings[middle]->at + mappings[middle]->size <= at) low = middle + 1;
        else high = middle;
    }
    return low;
}

typedef enum { UNMAPPED, REMAPPED, GONE } Fate;

/* Take out the mappings that overlap a range, and return them. What lives on goes back first. */
static Mapping *drop(char *at, size_t size, Fate fate) {
    Mapping *dropped = NULL;
    int first = first_past(at), last = first;
    size += -size & (getpagesize() - 1);
    for (; last < mapping_count && (uintptr_t)mappings[last]->at < (uintptr_t)at + size; last++) {
        Mapping *mapping = mappings[last];
        int is_whole = at <= mapping->at && (size_t)(mapping->at + mapping->size - at) <= size;
        if (fate != GONE) count_last(mapping);
        if (fate == REMAPPED || (fate == UNMAPPED && !is_whole)) move_back(mapping);
        mapping->next = dropped, dropped = mapping;
    }
    memmove(&mappings[first], &mappings[last], (mapping_count - last) * sizeof *mappings);
    mapping_count -= last - first;
    return dropped;
}

static void forget(void *at, size_t size, Fate fate) {
    int before = errno;
    if (mapping_count && !((uintptr_t)at % getpagesize()) && own_pid && lock())
        unlock_and_free(drop(at, size, fate));
    errno = before;
}

void drop_mappings(void) { forget(NULL, INTPTR_MAX, REMAPPED); }

int has_mappings(void) { return mapping_count > 0; }

void count_mappings(void) {
    if (!mapping_count || !lock()) return;
    for (int place = 0; place < mapping_count; place++) count_last(mappings[place]);
    unlock_and_free(NULL);
}

/* Give a new mapping of the source what the cache has, and tell the filler what it lacks.

   Once the script can write to a private mapping, that cannot move. So all of it is checked now. */
static int prepare(const Setup *in, Mapping *mapping, int descriptor, int *is_in_memory, int may_wait) {
    File *file = mapping->file;
    int is_writable = mapping->protection & PROT_WRITE, is_whole = 1;
    int64_t last = mapping->first + mapping->count;
    int local = open_checked(in, file, mapping->first, last, is_writable ? INT64_MAX : CHECKED_AT_ONCE);
    int wish = file->size >= OWN_FILE_FROM && !file->is_brief ? NEEDS_A_FILE : 0;
    if (local < 0 && file->size <= LARGEST_PACKED)
        *is_in_memory = (local = copy_to_memory(in, file, &mapping->origin)) >= 0;
    for (int64_t number = mapping->first; number < last; number++)
        is_whole &= local >= 0 && file->parts[number].is_checked;
    if (*is_in_memory && wish) note(in, file, wish, -1, -1);
    if (!*is_in_memory && !is_whole) note(in, file, MISSED | wish, -1, descriptor);
    int traits = mapping->is_private * PRIVATE | !!is_writable * WRITABLE;
    if (!*is_in_memory && !is_whole && may_wait &&
        await_mapping(in, file, mapping->offset, mapping->offset + mapping->size, traits)) {
        if (local >= 0) close(local);
        return prepare(in, mapping, descriptor, is_in_memory, 0);
    }
    if (!is_writable) {
        mapping->anchor = mmap(NULL, mapping->size, PROT_READ, MAP_SHARED, descriptor, mapping->offset);
        if (mapping->anchor == MAP_FAILED) mapping->anchor = NULL;
    }
    return local;
}

static void admit(const Setup *in, Mapping *mapping, int descriptor, int is_servable) {
    File *file = mapping->file;
    int is_in_memory = 0, local = is_servable ? prepare(in, mapping, descriptor, &is_in_memory, 1) : -1;
    int is_watched = file->holding != IN_MEMORY && start_watching(in);
    mapping->is_given_back = !is_servable && file->holding == SOURCE;
    for (int64_t place = 0; file->holding != SOURCE && place < mapping->count; place++)
        mapping->stretches[place].is_moved = 1, mapping->moved++;
    if (is_servable) mark_inode(MOVED, file->device, file->inode);
    if (lock()) {
        Mapping *dropped = drop(mapping->at, mapping->size, GONE);
        if (mapping_count < MOST_MAPPINGS) {
            int place = first_past(mapping->at);
            memmove(&mappings[place + 1], &mappings[place], (mapping_count - place) * sizeof *mappings);
            mappings[place] = mapping, mapping_count++;
            mapping->is_movable = is_servable && is_watched && mapping->anchor;
            if (local >= 0 && is_watched && may_move(file)) {
                if (!is_in_memory) move(in, mapping, local, 1);
                else if (overlay(mapping, local, 0, mapping->count))
                    copied_bytes += mapping->copied = file->size;
            }
        } else {
            name_unserved(in, file, UNMOVABLE);
            mapping->next = dropped, dropped = mapping;
        }
        unlock_and_free(dropped);
    }
    if (local >= 0) close(local);
}

static void *map_tracked(void *wish, size_t size, int protection, int flags, int descriptor, off_t at) {
    const Setup *in = setup;
    int is_same, before = errno;
    File *file = in ? up_to_date(in, descriptor, &is_same) : NULL;
    int is_source = file && file->holding == SOURCE;
    /* A shared mapping of a descriptor that can write may be made writable at any time. */
    int can_write = is_source && flags & MAP_SHARED && fcntl(descriptor, F_GETFL) & O_RDWR;
    if (can_write) mark_inode(WRITABLY_MAPPED, file->device, file->inode);
    int is_plain = (protection | PROT_WRITE) == (PROT_READ | PROT_WRITE) && !(flags & MAP_LOCKED);
    int is_servable = is_source && is_same && is_plain && !can_write && may_move(file);
    char *made = mmap(wish, size, protection, is_servable ? flags & ~MAP_POPULATE : flags, descriptor, at);
    if (made == MAP_FAILED) before = errno;
    if (made != MAP_FAILED && file && at < file->size) {
        int64_t used = LEAST((int64_t)size, file->size - at), first = at / PART_SIZE;
        int64_t count = (at + used - 1) / PART_SIZE + 1 - first;
        Mapping *mapping = calloc(1, sizeof(Mapping) + count * sizeof(Stretch));
        if (is_source && !is_servable)
            name_unserved(in, file, can_write ? MAPPED_TO_WRITE : is_plain ? WAS_WRITTEN : UNMOVABLE);
        if (mapping) {
            *mapping = (Mapping){made, used, at, now(), .protection = protection, .file = file,
                                 .is_private = !(flags & MAP_SHARED), .first = first, .count = count};
            file->users++;
            admit(in, mapping, descriptor, is_servable);
        }
        if (is_servable && flags & MAP_POPULATE) madvise(made, used, MADV_WILLNEED);
    }
    let_go(file);
    errno = before;
    return made;
}

static void *our_mmap(void *wish, size_t size, int protection, int flags, int descriptor, off_t at) {
    if (flags & MAP_FIXED) forget(wish, size, UNMAPPED);
    if (flags & MAP_ANONYMOUS || !is_tracked(descriptor))
        return mmap(wish, size, protection, flags, descriptor, at);
    return map_tracked(wish, size, protection, flags, descriptor, at);
}

static int our_munmap(void *at, size_t size) {
    forget(at, size, UNMAPPED);
    return munmap(at, size);
}

static void *our_mremap(void *at, size_t size, size_t new_size, int flags, void *to) {
    forget(at, size, REMAPPED);
    if (flags & MREMAP_FIXED) forget(to, new_size, UNMAPPED);
    return mremap(at, size, new_size, flags, flags & ~MREMAP_MAYMOVE ? to : NULL);
}

void mappings_before_fork(void) {
    if (take(&mappings_lock)) is_locked_for_fork = 1;
}

void mappings_in_parent(void) {
    if (!is_locked_for_fork) return;
    is_locked_for_fork = 0;
    pthread_mutex_unlock(&mappings_lock);
}

void mappings_in_child(void) {
    mappings_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    is_locked_for_fork = 0;
    reset_watcher();
}

/* A child has no watcher, and none of its parent's pages of a file. */
void watch_again(void) {
    const Setup *in = setup;
    int is_watched = in && mapping_count && start_watching(in);
    if (!in || !mapping_count || !lock()) return;
    for (int place = 0; place < mapping_count; place++) {
        Mapping *mapping = mappings[place];
        mapping->made_at = now();
        for (int64_t part = 0; part < mapping->count; part++)
            mapping->stretches[part].pages = mapping->stretches[part].pages_before = 0;
        if (!is_watched && mapping->anchor) move_back(mapping);
    }
    move_back_marked();
    unlock_and_free(NULL);
}

const Hook mapping_hooks[] = {
    {"mmap", our_mmap}, {"mmap64", our_mmap}, {"munmap", our_munmap}, {"mremap", our_mremap}, {0}};
