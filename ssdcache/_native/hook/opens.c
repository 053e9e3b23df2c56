/* Opening files: which descriptor the script gets. */
#include "hook.h"

#define AWAIT_FOR (2000 * MS)
#define HARMLESS (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOATIME | O_LARGEFILE)
#define WRITING (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)

int reopen(int descriptor, int flags) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, flags);
}

/* The descriptor's own name is free and cannot be out of date, but has the last link resolved. */
static int real_name(int descriptor, const char *name, char real[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t size = readlink(link, real, PATH_MAX - 1);
    real[MOST(size, 0)] = 0;
    return !strcmp(real, name) || resolve_folder(name, real);
}

File *take_up(const Setup *in, int descriptor, const char *name, int flags, int64_t time) {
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
        count_bytes(in, 0, CACHED, file->is_brief ? now() - opened_at : 0);
        int is_there = find_unit(in, file, 0, is_in_sample() * AWAIT_FOR, &unit);
        count_file(in, !is_there || unit.origin != CACHED);
        if (is_in_sample() && (file->is_brief || !is_there)) report_miss(in, file);
    }
    let_go(file);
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

int duplicated(int descriptor, int copy) {
    if (copy >= 0 && (is_tracked(descriptor) || is_tracked(copy))) {
        File *file = tracked(descriptor, NULL);
        /* It may be the file that this number had before, opened again, as in the dry run. */
        if (!file && (fcntl(copy, F_GETFL) & (O_ACCMODE | O_DIRECT | O_PATH)) == O_RDONLY)
            file = tracked(copy, NULL);
        track(copy, file);
        let_go(file);
    }
    return copy;
}

static int our_dup(int from) { return duplicated(from, dup(from)); }
static int our_dup2(int from, int to) { return duplicated(from, dup2(from, to)); }
static int our_dup3(int from, int to, int flags) { return duplicated(from, dup3(from, to, flags)); }

static int moved(int result) { return forget_folders(), result; }
static int our_chdir(const char *path) { return moved(chdir(path)); }
static int our_fchdir(int folder) { return moved(fchdir(folder)); }

const Hook path_hooks[] = {
    {"open", our_open},         {"open64", our_open},         {"__open_2", our_open},
    {"__open64_2", our_open},   {"openat", our_openat},       {"openat64", our_openat},
    {"__openat_2", our_openat}, {"__openat64_2", our_openat}, {"creat", our_creat},
    {"creat64", our_creat},     {"fopen", our_fopen},         {"fopen64", our_fopen},
    {0}};

const Hook open_hooks[] = {
    {"fdopen", our_fdopen}, {"close", our_close}, {"fclose", our_fclose}, {"dup", our_dup},
    {"dup2", our_dup2},     {"dup3", our_dup3},   {"chdir", our_chdir},   {"fchdir", our_fchdir},
    {0}};
