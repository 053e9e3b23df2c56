/* A lock goes to the source's file, and lasts exactly as long as it would without us.

   One by `flock` lasts while anyone has that opening of the file, so the filler must not. A POSIX
   lock ends when its process closes any descriptor of the file, so that gets no copy or fetch. */
#include "hook.h"

#include <sys/file.h>

enum { TABLE = 1 << 16 };

static _Atomic uint8_t by_inode[TABLE]; /* the kinds that this process has taken */
static _Atomic uint8_t by_name[TABLE];  /* set for the path and the version of each POSIX lock's file */

static _Atomic uint8_t *slot_of(const void *bytes, size_t size) { return &by_name[xxh3(bytes, size) % TABLE]; }

int locks_on(const File *file) { return by_inode[file->inode % TABLE]; }

int is_locked(const char *name, uint64_t version) {
    return *slot_of(name, strlen(name)) || *slot_of(&version, sizeof version);
}

static int is_of_a_locked_file(const File *copy) { return is_locked(copy->path, copy->version); }

static void will_lock(int descriptor, int kind) {
    const Setup *in = setup;
    File *file = in ? tracked(descriptor, NULL) : NULL;
    if (!file) return;
    int before = errno;
    if (kind == LOCKED && !(file->holding == SOURCE && locks_on(file) & LOCKED)) {
        *slot_of(file->path, strlen(file->path)) = 1;
        *slot_of(&file->version, sizeof file->version) = 1;
        end_copies(in, is_of_a_locked_file);
    }
    become_the_source(in, descriptor, file);
    let_go(file);
    if ((file = tracked(descriptor, NULL))) {
        by_inode[file->inode % TABLE] |= kind;
        if (kind == FLOCKED && atomic_exchange(&file->is_lent, 0)) take_back(in, file->path, 0);
    }
    let_go(file);
    errno = before;
}

static int our_flock(int descriptor, int operation) {
    will_lock(descriptor, FLOCKED);
    return flock(descriptor, operation);
}

static int our_lockf(int descriptor, int command, off_t size) {
    will_lock(descriptor, LOCKED);
    return lockf(descriptor, command, size);
}

static int our_fcntl(int descriptor, int command, void *argument) {
    if (command == F_SETLK || command == F_SETLKW || command == F_GETLK) will_lock(descriptor, LOCKED);
    if (command == F_OFD_SETLK || command == F_OFD_SETLKW || command == F_OFD_GETLK)
        will_lock(descriptor, FLOCKED);
    int result = fcntl(descriptor, command, argument);
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? duplicated(descriptor, result) : result;
}

const Hook lock_hooks[] = {{"flock", our_flock}, {"lockf", our_lockf},   {"lockf64", our_lockf},
                           {"fcntl", our_fcntl}, {"fcntl64", our_fcntl}, {0}};
