#define _GNU_SOURCE
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/stat.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "hash.h"

#ifndef AT_STATX_FORCE_SYNC
#define AT_STATX_FORCE_SYNC 0x2000
#endif

enum { ONE_REQUEST = 128 << 10, FLAGS = O_RDONLY | O_NONBLOCK | O_CLOEXEC };

static int compare(const File *file, Stamp now) { return is_same_stamp(file->stamp, now) ? 0 : CHANGED; }

static Stamp stamp_in(const struct statx *status) {
    return (Stamp){status->stx_size, NANOSECONDS(status->stx_mtime), NANOSECONDS(status->stx_ctime)};
}

static int compare_with(const File *file, const struct statx *now) { return compare(file, stamp_in(now)); }

static int compare_by_fstat(const File *file, int descriptor) {
    struct stat now;
    if (fstat(descriptor, &now)) return errno;
    return compare(file, stamp_of(&now));
}

static int compare_by_statx(const File *file, int descriptor, int flags, unsigned mask) {
    struct statx now;
    if (syscall(SYS_statx, descriptor, "", flags | AT_EMPTY_PATH, mask, &now))
        return compare_by_fstat(file, descriptor);
    return compare_with(file, &now);
}

static int compare_after_close(const File *file) {
    struct statx now;
    const unsigned mask = STATX_MTIME | STATX_CTIME | STATX_SIZE;
    if (!syscall(SYS_statx, AT_FDCWD, file->path, 0, mask, &now) && now.stx_mask & STATX_ATIME)
        return compare_with(file, &now);
    int descriptor = open(file->path, FLAGS);
    if (descriptor < 0) return errno;
    int outcome = compare_by_statx(file, descriptor, 0, mask);
    close(descriptor);
    return outcome;
}

/* A fork during a direct read can send its bytes to the child's copy of a page: see direct.py. Reads
 * are direct only in processes that do not fork, but a library might. This is odd during a fork. */
static _Atomic unsigned fork_edges;

static void count_fork_edge(void) { fork_edges++; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(count_fork_edge, count_fork_edge, count_fork_edge);
}

static Mount mount_of(const File *file, dev_t device) {
    for (size_t i = 0; i < file->mount_count; i++)
        if (file->mounts[i].device == device) return file->mounts[i];
    return (Mount){device, FROM_SERVER}; /* it was just mounted, and may be of any kind */
}

static int read_all(File *file, int descriptor) {
    for (int64_t done = 0, more; done < file->size; done += more)
        if ((more = pread(descriptor, file->data + done, file->size - done, file->range.start + done)) <= 0)
            return more ? errno : CHANGED;
    return 0;
}

/* What was read of a file that `is_unsettled`, as Python has it, gets no version. */
static uint64_t version_of(const File *file) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t changed = file->stamp.ctime ?: file->stamp.mtime;
    double age = now.tv_sec - changed / BILLION + now.tv_nsec / 1e9;
    if (file->data && changed % BILLION == 0 && -2 < age && age < 2) return 0;
    return mounted_version(file->stamp);
}

static int64_t wall_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return NANOSECONDS(now);
}

static int read_open_file(File *file, int descriptor, int64_t opened, Recheck *recheck) {
    struct stat before;
    if (fstat(descriptor, &before)) return errno;
    file->stamp = stamp_of(&before);
    if (!S_ISREG(before.st_mode) || file->stamp.mtime == INT64_MIN || file->stamp.ctime == INT64_MIN)
        return UNUSUAL;
    file->size = before.st_size;
    if (file->size > file->largest) return 0;
    if (opened <= file->stamp.ctime && file->stamp.ctime <= wall_clock())
        return CHANGED; /* `has_changed_since` */
    if (!(file->data = malloc(file->size + 1))) return UNUSUAL;
    Mount mount = mount_of(file, before.st_dev);
    unsigned forks_before = fork_edges;
    int is_direct = mount.is_direct && forks_before % 2 == 0 && !fcntl(descriptor, F_SETFL, O_DIRECT);
    int outcome = read_all(file, descriptor);
    if (is_direct && (outcome == EINVAL /* it wants alignment */ || fork_edges != forks_before))
        outcome = fcntl(descriptor, F_SETFL, 0) ? errno : read_all(file, descriptor);
    if (outcome) return outcome;
    file->checksum = xxh3(file->data, file->size);
    if ((*recheck = mount.recheck) == AFTER_CLOSE) return 0;
    if (*recheck == BY_SIZE && file->size <= ONE_REQUEST) return compare_by_fstat(file, descriptor);
    return compare_by_statx(file, descriptor, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS);
}

static void look_again(File *file) {
    struct statx now;
    file->outcome = UNUSUAL;
    if (syscall(SYS_statx, AT_FDCWD, file->path, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &now)) return;
    Stamp stamp = stamp_in(&now);
    if (stamp.mtime == INT64_MIN || stamp.ctime == INT64_MIN) return;
    file->outcome = 0, file->size = stamp.size;
    file->version = mounted_version(stamp), file->checksum = version_without_ctime(stamp);
}

/* As `Backends.read_and_confirm`, but the caller compares the version. The descriptor may be direct. */
static void read_range(File *file) {
    const Range *range = &file->range;
    struct statx now = {0};
    unsigned forks_before = fork_edges;
    file->size = file->largest;
    int is_whole = forks_before % 2 == 0 && (file->data = malloc(file->size + 1)) &&
                   !read_all(file, range->descriptor) && fork_edges == forks_before;
    if (is_whole && range->total >= 0)
        is_whole = !syscall(SYS_statx, range->descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC,
                            STATX_BASIC_STATS, &now) && (int64_t)now.stx_size == range->total;
    file->outcome = is_whole ? 0 : UNUSUAL, file->version = mounted_version(stamp_in(&now));
    if (!is_whole) free(file->data), file->data = NULL;
}

void read_file(File *file) {
    if (!file->path) return read_range(file);
    if (file->largest == VERSION_ONLY) return look_again(file);
    Recheck recheck = BY_SIZE;
    int64_t opened = wall_clock();
    int descriptor = open(file->path, FLAGS | (file->follows_links ? 0 : O_NOFOLLOW));
    if (descriptor < 0) {
        file->outcome = errno == ELOOP ? UNUSUAL : errno;
        return;
    }
    file->outcome = read_open_file(file, descriptor, opened, &recheck);
    close(descriptor);
    if (!file->outcome && recheck == AFTER_CLOSE) file->outcome = compare_after_close(file);
    if (file->outcome) {
        free(file->data);
        file->data = NULL;
    } else
        file->version = version_of(file);
}
