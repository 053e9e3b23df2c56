/* What must happen before the job writes to a file, renames it or deletes it. */
#include "hook.h"

/* A file may have other names, under a root or not. So it is marked by its version and inode too. */
void will_change(int folder, const char *path, int is_in_place) {
    const Setup *in = is_dry_run ? NULL : setup;
    char name[PATH_MAX], real[PATH_MAX], target[PATH_MAX];
    const char *names[4] = {0};
    struct stat status;
    int before = errno, is_inside = locate(in, folder, path, name);
    int exists = in && path && !fstatat(folder, path, &status, 0), is_there = exists && S_ISREG(status.st_mode);
    errno = before;
    if (!is_inside && !is_there) return;
    if (is_inside) {
        if (!resolve_folder(name, real)) strcpy(real, name);
        mark_path(names[0] = real), mark_path(names[1] = name);
        if (is_in_place && realpath(name, target)) mark_path(names[2] = target);
    }
    if (is_there) mark_inode(OUTDATED, version_of(&status), 0);
    if (is_there && is_in_place) {
        mark_inode(WRITTEN, version_of(&status), status.st_ino);
        mark_inode(WRITTEN, status.st_dev, status.st_ino);
    }
    end_copies(in, is_outdated);
    if (is_inside && !is_in_place) take_back(in, real, 1);
    move_back_written();
    if (is_there && is_in_place) announce_write(in, status.st_dev, status.st_ino);
    tell_other_nodes(in, folder, path, names, exists ? &status : NULL, is_in_place);
    errno = before;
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

const Hook change_hooks[] = {
    {"rename", our_rename},     {"renameat", our_renameat},   {"unlink", our_unlink},
    {"unlinkat", our_unlinkat}, {"remove", our_remove},       {"truncate", our_truncate},
    {"truncate64", our_truncate}, {0}};
