/* Opening, locking and changing files: which descriptor the script gets, and when a copy must go. */
#include "hook.h"

#include <sys/file.h>

enum { INODES = 1 << 14, REOPENED = 256, SHARD_AFTER = 4, CHECKED_FOR_A_COPY = 256 * MIB };
#define AWAIT_FOR (2000 * MS)
#define HARMLESS (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOATIME | O_LARGEFILE)
#define WRITING (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)

static _Atomic uint8_t locks[INODES]; /* the kinds that this process has taken, by inode */
static _Atomic uint64_t reopened[REOPENED];

int locks_on(const File *file) { return locks[file->inode % INODES]; }

int reopen(int descriptor, int flags) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, flags);
}

int open_same_version(const File *file) {
    struct stat status;
    int source = open(file->path, O_RDONLY | O_CLOEXEC);
    if (source < 0 || (!fstat(source, &status) && version_of(&status) == file->version))
        return source;
    close(source);
    return -1;
}

/* Put another open file under a descriptor's number, at the same position. */
static int swap(int descriptor, int other) {
    if (other < 0) return 0;
    int flags = fcntl(descriptor, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0;
    int has_worked = lseek(other, lseek(descriptor, 0, SEEK_CUR), SEEK_SET) >= 0 &&
                     dup3(other, descriptor, flags) >= 0;
    close(other);
    return has_worked;
}

/* The descriptor's own name is free and cannot be out of date, but has the last link resolved. */
static int real_name(int descriptor, const char *name, char real[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t size = readlink(link, real, PATH_MAX - 1);
    real[MOST(size, 0)] = 0;
    return !strcmp(real, name) || resolve_folder(name, real);
}

static File *take_up(const Setup *in, int descriptor, const char *name, int flags, int64_t time) {
    struct stat status;
    char real[PATH_MAX];
    int is_read = (flags & O_ACCMODE) != O_WRONLY && !(flags & O_PATH);
    File *file = NULL;
    if (is_read && !fstat(descriptor, &status) && S_ISREG(status.st_mode) && status.st_size &&
        real_name(descriptor, name, real))
        file = source_file(real, &status);
    if (file) file->opened_at = time;
    if (file) file->is_brief = is_in_sample() && file->size <= MIB;
    if (file && flags & O_DIRECT) name_unserved(in, file, DIRECT);
    track(descriptor, flags & O_DIRECT ? NULL : file);
    return file;
}

static void adopt(const Setup *in, int descriptor, const char *name, int flags, int64_t opened_at) {
    Unit unit;
    File *file = take_up(in, descriptor, name, flags, opened_at);
    if (file) {
        int is_there = find_unit(in, file, 0, is_in_sample() * AWAIT_FOR, &unit);
        count_file(in, !is_there || unit.is_first_use);
    }
    let_go(file);
}

void adopt_copy(int descriptor, File *file, Holding holding) {
    struct stat status;
    if (fstat(descriptor, &status)) return;
    file->holding = holding, file->device = status.st_dev, file->inode = status.st_ino;
    if (holding == IN_MEMORY) copied_bytes += file->size;
    copied_files++;
    track(descriptor, file);
}

/* Return a descriptor of a whole copy, and what kind it is. */
static int whole_copy(const Setup *in, File *file, Holding *holding, int *is_first_use) {
    int copy = file->size <= LARGEST_PACKED ? copy_to_memory(in, file, is_first_use) : -1;
    *holding = copy < 0 ? LOCAL : IN_MEMORY;
    if (copy >= 0) return count_bytes(in, file->size, *is_first_use, 0), copy;
    if ((copy = open_checked(in, file, 0, file->part_count, CHECKED_FOR_A_COPY)) < 0) return -1;
    int is_whole = lseek(copy, 0, SEEK_END) == file->size && !lseek(copy, 0, SEEK_SET);
    for (int64_t number = 0; number < file->part_count; number++)
        is_whole &= file->parts[number].is_checked;
    if (is_whole) return fcntl(copy, F_SETFL, 0), copy;
    close(copy);
    return -1;
}

/* As `Freshness.holds` in _run/state.py. */
static int is_fresh(const Setup *in, const Row *row) {
    if (in->is_immutable) return 1;
    int64_t checked = row->checked;
    return in->run && !in->run[RUN_CLOSED] && checked >= in->run[RUN_SINCE] &&
           checked <= now() + 1000 * MS;
}

/* A file that is opened again and again is read a little at a time, so a copy would be a waste. */
static int is_a_shard(const Row *row) {
    _Atomic uint64_t *slot = &reopened[row->version % REOPENED];
    uint64_t tag = row->version & ~255ULL, seen = *slot, times = (seen & ~255ULL) == tag ? seen & 255 : 0;
    *slot = tag | LEAST(times + 1, SHARD_AFTER);
    return times >= SHARD_AFTER;
}

/* Find a file's row, if the source need not be asked whether that still holds. */
int fresh_row(const Setup *in, const char *name, int64_t patience, Row *row) {
    uint8_t key[KEY];
    if (is_path_marked(name)) return 0;
    key_of(name, strlen(name), key);
    return find_whole(in, key, patience, row) && is_fresh(in, row) &&
           !is_inode_marked(OUTDATED, row->version, 0);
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
    int is_first_use = 0, copy = file ? whole_copy(in, file, &holding, &is_first_use) : -1;
    if (copy >= 0) {
        if (!(flags & O_CLOEXEC)) fcntl(copy, F_SETFD, 0);
        int lowest = fcntl(copy, flags & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
        if (lowest >= 0) close(MOST(copy, lowest)), copy = LEAST(copy, lowest);
        adopt_copy(copy, file, holding);
        count_file(in, is_first_use);
    }
    let_go(file);
    return copy;
}

int is_outdated(const File *copy) {
    return is_inode_marked(OUTDATED, copy->version, 0) || is_path_marked(copy->path);
}

/* A copy of a file that has since been replaced stays, as the old file would. */
static void become_the_source(const Setup *in, int descriptor, File *copy) {
    struct stat status;
    int64_t time = now();
    int source = open(copy->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (source < 0) return;
    if (fstat(source, &status) || fcntl(source, F_SETFL, 0) ||
        !(version_of(&status) == copy->version || is_inode_marked(WRITTEN, copy->version, status.st_ino)))
        close(source);
    else if (swap(descriptor, source))
        let_go(take_up(in, descriptor, copy->path, O_RDONLY, time));
}

/* Like `tracked`, but a copy first gives way to the source if the job has changed that. */
File *up_to_date(const Setup *in, int descriptor, int *is_same) {
    File *file = tracked(descriptor, is_same);
    if (!in || !file || file->holding == SOURCE || is_dry_run || !is_outdated(file)) return file;
    int before = errno;
    become_the_source(in, descriptor, file);
    let_go(file);
    errno = before;
    return tracked(descriptor, is_same);
}

/* A file may have other names, under a root or not. So it is marked by its version and inode too. */
void will_change(int folder, const char *path, int is_in_place) {
    const Setup *in = is_dry_run ? NULL : setup;
    char name[PATH_MAX], real[PATH_MAX], target[PATH_MAX];
    struct stat status;
    int before = errno, is_inside = locate(in, folder, path, name);
    int is_there = in && path && !fstatat(folder, path, &status, 0) && S_ISREG(status.st_mode);
    errno = before;
    if (!is_inside && !is_there) return;
    if (is_inside) {
        if (!resolve_folder(name, real)) strcpy(real, name);
        mark_path(name), mark_path(real);
        if (is_in_place && realpath(name, target)) mark_path(target);
    }
    if (is_there) mark_inode(OUTDATED, version_of(&status), 0);
    if (is_there && is_in_place) {
        mark_inode(WRITTEN, version_of(&status), status.st_ino);
        mark_inode(WRITTEN, status.st_dev, status.st_ino);
    }
    for (int descriptor = 0; copied_files && descriptor <= highest_tracked(); descriptor++)
        let_go(up_to_date(in, descriptor, NULL));
    if (is_inside && !is_in_place) take_back(in, real);
    move_back_written();
    if (is_there && is_in_place) announce_write(in, status.st_dev, status.st_ino);
    errno = before;
}

int our_openat(int folder, const char *path, int flags, mode_t mode) {
    const Setup *in = setup;
    char name[PATH_MAX], other[PATH_MAX];
    int before = errno, descriptor = -1, is_plain = !(flags & ~(HARMLESS | O_NOFOLLOW));
    if (flags & WRITING) will_change(folder, path, 1);
    if (flags & O_DIRECTORY || !locate(in, folder, path, name) || (is_dry_run && !is_plain)) {
        track(descriptor = openat(folder, path, flags, mode), NULL);
        return descriptor;
    }
    if (is_dry_run) {
        note_suffix(name);
        if (!ask_the_spy(name, other)) return -1;
        if (strcmp(name, other)) return open(other, flags & HARMLESS);
    }
    if (!(flags & ~HARMLESS) && ((is_in_sample() && !is_dry_run) || in->is_immutable)) {
        descriptor = fresh_copy(in, name, flags, AWAIT_FOR);
        if (descriptor < 0 && resolve_folder(name, other) && strcmp(name, other) && !is_path_marked(name))
            descriptor = fresh_copy(in, other, flags, AWAIT_FOR);
    }
    if (descriptor < 0) {
        int64_t time = now();
        if ((descriptor = openat(folder, path, flags, mode)) < 0) return -1;
        adopt(in, descriptor, name, flags, time);
    }
    errno = before;
    return descriptor;
}

static int our_open(const char *path, int flags, mode_t mode) {
    return our_openat(AT_FDCWD, path, flags, mode);
}

static int our_creat(const char *path, mode_t mode) {
    return our_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

static int only_reads(const char *mode) { return *mode == 'r' && !mode[1 + strspn(mode + 1, "bte")]; }

static FILE *our_fopen(const char *path, const char *mode) {
    char name[PATH_MAX];
    if (strpbrk(mode, "wa+")) will_change(AT_FDCWD, path, 1);
    if (!only_reads(mode) || !locate(setup, AT_FDCWD, path, name)) {
        FILE *stream = fopen(path, mode);
        if (stream) track(fileno(stream), NULL);
        return stream;
    }
    int descriptor = our_open(path, strchr(mode, 'e') ? O_CLOEXEC : 0, 0);
    if (descriptor < 0) return NULL;
    FILE *stream = fdopen(descriptor, mode);
    if (!stream) close(descriptor);
    return stream;
}

static FILE *our_fdopen(int descriptor, const char *mode) {
    if (strchr(mode, 'm')) track(descriptor, NULL); /* glibc will map it */
    return fdopen(descriptor, mode);
}

static int our_close(int descriptor) { return track(descriptor, NULL), close(descriptor); }

static int our_fclose(FILE *stream) { return track(stream->_fileno, NULL), fclose(stream); }

static int duplicated(int descriptor, int copy) {
    if (copy >= 0 && (is_tracked(descriptor) || is_tracked(copy))) {
        File *file = tracked(descriptor, NULL);
        track(copy, file);
        let_go(file);
    }
    return copy;
}

static int our_dup(int from) { return duplicated(from, dup(from)); }
static int our_dup2(int from, int to) { return duplicated(from, dup2(from, to)); }
static int our_dup3(int from, int to, int flags) { return duplicated(from, dup3(from, to, flags)); }

/* A lock goes to the source's file, and by `flock` to an opening of it that the filler lacks. */
static void will_lock(int descriptor, int kind) {
    const Setup *in = setup;
    int before = errno;
    File *file = tracked(descriptor, NULL);
    if (in && file && file->holding != SOURCE) {
        become_the_source(in, descriptor, file);
        let_go(file);
        file = tracked(descriptor, NULL);
    } else if (file && kind == FLOCKED && file->is_lent && !locks_on(file)) {
        swap(descriptor, reopen(descriptor, fcntl(descriptor, F_GETFL) | O_CLOEXEC));
    }
    if (file) locks[file->inode % INODES] |= kind;
    if (file) file->is_lent &= kind != FLOCKED;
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

static int our_renameat(int from, const char *old, int to, const char *new) {
    will_change(from, old, 0), will_change(to, new, 0);
    return renameat(from, old, to, new);
}

static int our_rename(const char *old, const char *new) {
    return our_renameat(AT_FDCWD, old, AT_FDCWD, new);
}

static int our_unlinkat(int folder, const char *path, int flags) {
    return will_change(folder, path, 0), unlinkat(folder, path, flags);
}

static int our_unlink(const char *path) { return will_change(AT_FDCWD, path, 0), unlink(path); }
static int our_remove(const char *path) { return will_change(AT_FDCWD, path, 0), remove(path); }

static int our_truncate(const char *path, off_t size) {
    return will_change(AT_FDCWD, path, 1), truncate(path, size);
}

static int moved(int result) { return forget_folders(), result; }
static int our_chdir(const char *path) { return moved(chdir(path)); }
static int our_fchdir(int folder) { return moved(fchdir(folder)); }

/* The interpreter's own calls of these come through Python's door. */
const Hook path_hooks[] = {
    {"open", our_open},         {"open64", our_open},         {"__open_2", our_open},
    {"__open64_2", our_open},   {"openat", our_openat},       {"openat64", our_openat},
    {"__openat_2", our_openat}, {"__openat64_2", our_openat}, {"creat", our_creat},
    {"creat64", our_creat},     {"fopen", our_fopen},         {"fopen64", our_fopen},
    {"rename", our_rename},     {"renameat", our_renameat},   {"unlink", our_unlink},
    {"unlinkat", our_unlinkat}, {"remove", our_remove},       {"truncate", our_truncate},
    {"truncate64", our_truncate}, {0}};

const Hook open_hooks[] = {
    {"fdopen", our_fdopen}, {"close", our_close}, {"fclose", our_fclose},  {"dup", our_dup},
    {"dup2", our_dup2},     {"dup3", our_dup3},   {"flock", our_flock},    {"lockf", our_lockf},
    {"lockf64", our_lockf}, {"fcntl", our_fcntl}, {"fcntl64", our_fcntl},  {"chdir", our_chdir},
    {"fchdir", our_fchdir}, {0}};
