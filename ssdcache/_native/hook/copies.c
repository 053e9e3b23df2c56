/* A *copy* stands in for a sample's small file, or any file of an immutable source. It gives way to
   the source's own descriptor when the file is locked or changed, or is kept past its batch. */
#include "hook.h"

enum { REOPENED = 256, SHARD_AFTER = 4, CHECKED_FOR_A_COPY = 256 * MIB };

pthread_mutex_t position_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static _Atomic uint64_t reopened[REOPENED];

void adopt_copy(int descriptor, File *file, Holding holding) {
    struct stat status;
    if (fstat(descriptor, &status)) return;
    file->holding = holding, file->device = status.st_dev, file->inode = status.st_ino;
    if (holding == IN_MEMORY) copied_bytes += file->size;
    file->opener = pthread_self();
    copied_files++;
    track(descriptor, file);
}

/* Return a descriptor of a whole copy, and what kind it is. */
static int whole_copy(const Setup *in, File *file, Holding *holding, Origin *origin) {
    int copy = file->size <= LARGEST_PACKED ? copy_to_memory(in, file, origin) : -1;
    *holding = copy < 0 ? LOCAL : IN_MEMORY;
    if (copy >= 0) return count_bytes(in, file->size, *origin, 0), copy;
    if ((copy = open_checked(in, file, 0, file->part_count, CHECKED_FOR_A_COPY)) < 0) return -1;
    int is_whole = lseek(copy, 0, SEEK_END) == file->size && !lseek(copy, 0, SEEK_SET);
    for (int64_t number = 0; number < file->part_count; number++)
        is_whole &= file->parts[number].is_checked;
    if (is_whole) return fcntl(copy, F_SETFL, 0), copy;
    close(copy);
    return -1;
}

static int needs_no_check(const Setup *in, const Row *row) {
    if (in->is_immutable) return 1;
    return in->run && !in->run[RUN_CLOSED] && is_fresh(row, in->run[RUN_SINCE], now() + CLOCK_SLACK);
}

/* A file that is opened again and again is read a little at a time, so a copy would be a waste. */
static int is_a_shard(const Row *row) {
    _Atomic uint64_t *slot = &reopened[row->version % REOPENED];
    uint64_t tag = row->version & ~255ULL, seen = *slot, times = (seen & ~255ULL) == tag ? seen & 255 : 0;
    *slot = tag | LEAST(times + 1, SHARD_AFTER);
    return times >= SHARD_AFTER;
}

/* The job may be writing to it, under another name or through a descriptor that it has kept open. */
static int may_be_written(const Setup *in, uint64_t version) {
    return is_inode_marked(OUTDATED, version, 0) || is_too_young(in, version) ||
           (marks[SLOTS] && (!version || has_ctime_since(version, in->began - CLOCK_TICK)));
}

/* Find a file's row, if the source need not be asked whether that still holds. */
int fresh_row(const Setup *in, const char *name, int64_t patience, Row *row) {
    uint8_t key[KEY];
    if (is_path_marked(name)) return 0;
    key_of(name, strlen(name), key);
    return find_whole(in, key, patience, row) && needs_no_check(in, row) &&
           !may_be_written(in, row->version) && !is_locked(name, row->version) &&
           (!in->run || row->kind == OVERFLOWED || pin_in_run(in, row->pack) || in->is_immutable);
}

/* Read all of a file whose row is fresh, if that is in a pack. */
int read_packed(const Setup *in, const char *name, const Row *row, char *into) {
    Unit unit;
    int is_packed = row->kind == PACKED || row->kind == OVERFLOWED;
    File *file = is_packed ? new_file(name, row->length, row->version) : NULL;
    if (file) use_row(in, file, row);
    int is_sound = file && find_unit(in, file, 0, 0, &unit) && unit.length == row->length &&
                   read_unit(in, file, &unit, into, 0, row->length);
    if (is_sound) count_bytes(in, row->length, unit.origin, 0);
    if (is_sound) count_file(in, unit.origin != CACHED);
    let_go(file);
    return is_sound;
}

/* Return a copy that needs no request to the source, or -1. */
int fresh_copy(const Setup *in, const char *name, int flags, int64_t patience) {
    Row row;
    if (!fresh_row(in, name, patience, &row) || !row.length) return -1;
    if (!in->is_immutable && row.length > MIB && (row.length > LARGEST_PACKED || is_a_shard(&row)))
        return -1;
    File *file = new_file(name, row.length, row.version);
    if (file) use_row(in, file, &row);
    Holding holding;
    Origin origin = CACHED;
    int copy = file ? whole_copy(in, file, &holding, &origin) : -1;
    if (copy >= 0) {
        if (!(flags & O_CLOEXEC)) fcntl(copy, F_SETFD, 0);
        int lowest = fcntl(copy, flags & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
        if (lowest >= 0) close(MOST(copy, lowest)), copy = LEAST(copy, lowest);
        adopt_copy(copy, file, holding);
        count_file(in, origin != CACHED);
    }
    let_go(file);
    return copy;
}

int open_same_version(const File *file) {
    struct stat status;
    int source = open(file->path, O_RDONLY | O_CLOEXEC);
    if (source < 0 || (!fstat(source, &status) && version_of(&status) == file->version))
        return source;
    close(source);
    return -1;
}

int is_outdated(const File *copy) {
    return is_inode_marked(OUTDATED, copy->version, 0) || is_path_marked(copy->path);
}

/* Put the source under each number that a copy has, at the same position. */
static void swap(const Setup *in, int descriptor, File *copy, int source, int64_t opened_at) {
    if (!take(&position_lock)) return;
    off_t position = lseek(source, lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    int is_there = position >= 0;
    if (is_there && copy->holding == IN_MEMORY && copy->size > MIB) /* its rest will be counted as it is read */
        uncount_bytes(in, MOST(0, copy->size - position));
    for (int number = 0; is_there && number <= highest_tracked(); number++) {
        File *file = tracked(number, NULL);
        if (file == copy && dup3(source, number, fcntl(number, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0) >= 0)
            let_go(take_up(in, number, copy->path, O_RDONLY, opened_at));
        let_go(file);
    }
    pthread_mutex_unlock(&position_lock);
}

/* A copy of a file that has since been replaced stays, as the old file would. */
void become_the_source(const Setup *in, int descriptor, File *copy) {
    struct stat status;
    if (copy->holding == SOURCE || copy->is_orphan || is_dry_run) return;
    int before = errno;
    int64_t time = now();
    int source = open(copy->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (source >= 0 && !fstat(source, &status) && !fcntl(source, F_SETFL, 0) &&
        (version_of(&status) == copy->version || is_inode_marked(WRITTEN, copy->version, status.st_ino)))
        swap(in, descriptor, copy, source, time);
    else
        copy->is_orphan = 1;
    if (source >= 0) close(source);
    errno = before;
}

/* Like `tracked`, but a copy first gives way if another process of the job has changed the file. */
File *up_to_date(const Setup *in, int descriptor, int *is_same) {
    File *file = tracked(descriptor, is_same);
    if (!in || !file || file->holding == SOURCE || !is_outdated(file)) return file;
    become_the_source(in, descriptor, file);
    let_go(file);
    return tracked(descriptor, is_same);
}

void end_copies(const Setup *in, int (*is_due)(const File *copy)) {
    for (int descriptor = 0; in && copied_files && descriptor <= highest_tracked(); descriptor++) {
        File *file = tracked(descriptor, NULL);
        if (file && file->holding != SOURCE && is_due(file)) become_the_source(in, descriptor, file);
        let_go(file);
    }
}

static int is_this_threads(const File *copy) { return pthread_equal(copy->opener, pthread_self()); }

void end_batch(const Setup *in) {
    if (in && !in->is_immutable) end_copies(in, is_this_threads);
}
