/* `stat` of a sample's file and `fstat` of a copy give the source's values. The source is asked once
   for each version, and the filler or the helper keeps its answer. */
#include "hook.h"

enum { SUFFIXES = 64 };

static uint64_t opened_suffixes[SUFFIXES]; /* in the dry run */

static uint64_t suffix_of(const char *name) {
    const char *dot = strrchr(strrchr(name, '/'), '.');
    return dot ? xxh3(dot, strlen(dot)) : 0;
}

void note_suffix(const char *name) { opened_suffixes[suffix_of(name) % SUFFIXES] = suffix_of(name); }

/* The dry run would wait for each file that a library looks at before it opens it. */
static int is_about_to_be_opened(const char *name) {
    uint64_t suffix = suffix_of(name);
    return suffix && opened_suffixes[suffix % SUFFIXES] == suffix;
}

static int ask_the_source(const Setup *in, const char *name, struct stat *status) {
    struct stat saved;
    if (stat(name, status)) return -1;
    uint64_t version = version_of(status);
    if (!S_ISREG(status->st_mode) || is_path_marked(name)) return 0;
    if (in->run && !is_dry_run) in->run[RUN_WANTS_STATUSES] = 1;
    if (!saved_status(in, name, version, &saved)) note_status(in, name, version, status);
    return 0;
}

static int status_of_copy(const Setup *in, const File *copy, struct stat *status) {
    return saved_status(in, copy->path, copy->version, status) ||
           (!ask_the_source(in, copy->path, status) && version_of(status) == copy->version);
}

/* Like `fresh_row`, for a name whose folder may have links in it. */
int checked_row(const Setup *in, const char *name, char real[PATH_MAX], Row *row) {
    if (fresh_row(in, strcpy(real, name), 0, row)) return 1;
    if (is_path_marked(name) || !resolve_folder(name, real)) return strcpy(real, name), 0;
    return strcmp(name, real) && fresh_row(in, real, 0, row);
}

/* Like `stat`, for a name under a root. */
int sample_status(const Setup *in, const char *name, int may_ask, struct stat *status) {
    char real[PATH_MAX];
    Row row;
    if (checked_row(in, name, real, &row) && saved_status(in, real, row.version, status)) return 0;
    return may_ask ? ask_the_source(in, real, status) : -1;
}

static int our_stat(const char *path, struct stat *status) {
    const Setup *in = setup;
    char name[PATH_MAX], stand_in[PATH_MAX];
    int before = errno;
    if (!(is_in_sample() || is_dry_run) || !locate(in, AT_FDCWD, path, name)) return stat(path, status);
    if (is_dry_run && is_about_to_be_opened(name))
        return ask_the_spy(name, stand_in) ? stat(stand_in, status) : -1;
    return sample_status(in, name, 1, status) ? -1 : (errno = before, 0);
}

static int our_access(const char *path, int mode) {
    const Setup *in = setup;
    char name[PATH_MAX], real[PATH_MAX];
    Row row;
    int before = errno, is_to_read = is_in_sample() && !(mode & ~R_OK);
    if (is_to_read && locate(in, AT_FDCWD, path, name) && checked_row(in, name, real, &row))
        return errno = before, 0;
    return errno = before, access(path, mode);
}

static int our_fstat(int descriptor, struct stat *status) {
    const Setup *in = setup;
    struct stat source;
    int before = errno;
    File *file = in ? up_to_date(in, descriptor, NULL) : NULL;
    int is_known = file && file->holding != SOURCE && status_of_copy(in, file, &source);
    let_go(file);
    errno = before;
    return is_known ? (*status = source, 0) : fstat(descriptor, status);
}

/* What a library calls that was built for a glibc before 2.33. */
static int our_xstat(int layout, const char *path, struct stat *status) { return our_stat(path, status); }
static int our_fxstat(int layout, int file, struct stat *status) { return our_fstat(file, status); }

const Hook stat_hooks[] = {
    {"stat", our_stat},   {"stat64", our_stat},   {"__xstat", our_xstat},   {"__xstat64", our_xstat},
    {"fstat", our_fstat}, {"fstat64", our_fstat}, {"__fxstat", our_fxstat}, {"__fxstat64", our_fxstat},
    {"access", our_access}, {0}};
