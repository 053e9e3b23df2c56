#define _GNU_SOURCE
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/stat.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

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

static Recheck recheck_for(const File *file, dev_t device) {
    for (size_t i = 0; i < file->mount_count; i++)
        if (file->mounts[i].device == device) return file->mounts[i].recheck;
    return FROM_SERVER; /* it was just mounted, and may be of any kind */
}

static int read_open_file(File *file, int descriptor, Recheck *recheck) {
    struct stat before;
    if (fstat(descriptor, &before)) return errno;
    if (!S_ISREG(before.st_mode) || llabs(before.st_mtim.tv_sec) > LATEST_SECOND) return UNUSUAL;
    file->size = before.st_size;
    file->mtime = before.st_mtim.tv_sec * BILLION + before.st_mtim.tv_nsec;
    if (file->size > file->largest) return 0;
    if (!(file->data = malloc(file->size + 1))) return UNUSUAL;
    for (int64_t done = 0, more; done < file->size; done += more)
        if ((more = pread(descriptor, file->data + done, file->size - done, done)) <= 0)
            return more ? errno : CHANGED;
    if ((*recheck = recheck_for(file, before.st_dev)) == AFTER_CLOSE) return 0;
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
    }
}
