#define _GNU_SOURCE
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/stat.h>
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
static const int64_t BILLION = 1000000000, LATEST_SECOND = INT64_MAX / 1000000000 - 1;

static int compare(const File *file, int64_t size, int64_t seconds, int64_t nanoseconds) {
    int is_same = size == file->size && llabs(seconds) <= LATEST_SECOND &&
                  seconds * BILLION + nanoseconds == file->mtime;
    return is_same ? 0 : CHANGED;
}

static int compare_by_fstat(const File *file, int descriptor) {
    struct stat now;
    if (fstat(descriptor, &now)) return errno;
    return compare(file, now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec);
}

static int compare_by_statx(const File *file, int descriptor, int flags, unsigned mask) {
    struct statx now;
    if (syscall(SYS_statx, descriptor, "", flags | AT_EMPTY_PATH, mask, &now))
        return compare_by_fstat(file, descriptor);
    return compare(file, now.stx_size, now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec);
}

static int compare_after_close(const File *file) {
    struct statx now;
    const unsigned mask = STATX_MTIME | STATX_SIZE;
    if (!syscall(SYS_statx, AT_FDCWD, file->path, 0, mask, &now) && now.stx_mask & STATX_ATIME)
        return compare(file, now.stx_size, now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec);
    int descriptor = open(file->path, FLAGS);
    if (descriptor < 0) return errno;
    int outcome = compare_by_statx(file, descriptor, 0, mask);
    close(descriptor);
    return outcome;
}

static Mount mount_of(const File *file, dev_t device) {
    for (size_t i = 0; i < file->mount_count; i++)
        if (file->mounts[i].device == device) return file->mounts[i];
    return (Mount){device, FROM_SERVER}; /* it was just mounted, and may be of any kind */
}

static int read_all(File *file, int descriptor) {
    for (int64_t done = 0, more; done < file->size; done += more)
        if ((more = pread(descriptor, file->data + done, file->size - done, done)) <= 0)
            return more ? errno : CHANGED;
    return 0;
}

/* As `version_of` and `_settled_version` in Python. */
static uint64_t version_of(const File *file) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double age = now.tv_sec - file->mtime / BILLION + now.tv_nsec / 1e9;
    if (file->data && file->mtime % BILLION == 0 && -2 < age && age < 2) return 0;
    char text[48];
    int length = sprintf(text, "%lld %lld", (long long)file->size, (long long)file->mtime);
    uint64_t version = xxh3(text, length);
    return version ? version : 1;
}

static int read_open_file(File *file, int descriptor, Recheck *recheck) {
    struct stat before;
    if (fstat(descriptor, &before)) return errno;
    if (!S_ISREG(before.st_mode) || llabs(before.st_mtim.tv_sec) > LATEST_SECOND) return UNUSUAL;
    file->size = before.st_size;
    file->mtime = before.st_mtim.tv_sec * BILLION + before.st_mtim.tv_nsec;
    if (file->size > file->largest) return 0;
    if (!(file->data = malloc(file->size + 1))) return UNUSUAL;
    Mount mount = mount_of(file, before.st_dev);
    int is_direct = mount.is_direct && !fcntl(descriptor, F_SETFL, O_DIRECT);
    int outcome = read_all(file, descriptor);
    if (outcome == EINVAL && is_direct && !fcntl(descriptor, F_SETFL, 0)) /* it wants alignment */
        outcome = read_all(file, descriptor);
    if (outcome) return outcome;
    file->checksum = xxh3(file->data, file->size);
    if ((*recheck = mount.recheck) == AFTER_CLOSE) return 0;
    if (*recheck == BY_SIZE && file->size <= ONE_REQUEST) return compare_by_fstat(file, descriptor);
    return compare_by_statx(file, descriptor, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS);
}

void read_file(File *file) {
    Recheck recheck = BY_SIZE;
    int descriptor = open(file->path, FLAGS | (file->follows_links ? 0 : O_NOFOLLOW));
    if (descriptor < 0) {
        file->outcome = errno == ELOOP ? UNUSUAL : errno;
        return;
    }
    file->outcome = read_open_file(file, descriptor, &recheck);
    close(descriptor);
    if (!file->outcome && recheck == AFTER_CLOSE) file->outcome = compare_after_close(file);
    if (file->outcome) {
        free(file->data);
        file->data = NULL;
    } else
        file->version = version_of(file);
}
