/* Answering Python's own `stat` and listings. A listing that we have is *replayed* to the real
   `scandir` or `listdir`, so that the script gets their own objects. */
#include "../module.h"
#include "hook.h"

#include <dirent.h>

enum { REPLAYS = 64 };

typedef struct {
    char path[PATH_MAX]; /* as the script spells it, since an audit hook may list another first */
    size_t at, size;
    char entries[]; /* as getdents64 gave them */
} Replay;

static _Thread_local Replay *for_the_next;
static _Atomic int open_replays;
static struct {
    DIR *_Atomic stand_in;
    Replay *replay;
} replays[REPLAYS];

static int place_of(DIR *folder) {
    for (int at = 0; open_replays && at < REPLAYS; at++)
        if (replays[at].stand_in == folder) return at;
    return -1;
}

static DIR *our_opendir(const char *path) {
    DIR *stand_in = for_the_next && !strcmp(for_the_next->path, path) ? opendir("/proc") : NULL;
    for (int at = 0; stand_in && at < REPLAYS; at++)
        if (atomic_compare_exchange_strong(&replays[at].stand_in, &(DIR *){NULL}, stand_in)) {
            replays[at].replay = for_the_next, for_the_next = NULL;
            open_replays++;
            return stand_in;
        }
    if (stand_in) closedir(stand_in);
    return opendir(path);
}

static struct dirent64 *our_readdir(DIR *folder) {
    int at = place_of(folder);
    if (at < 0) return readdir64(folder);
    Replay *replay = replays[at].replay;
    if (replay->at >= replay->size) return NULL;
    struct dirent64 *entry = (void *)(replay->entries + replay->at);
    replay->at += entry->d_reclen;
    return entry;
}

static int our_closedir(DIR *folder) {
    int at = place_of(folder);
    if (at >= 0) {
        free(replays[at].replay);
        replays[at].stand_in = NULL;
        open_replays--;
    }
    return closedir(folder);
}

const Hook folder_hooks[] = {{"opendir", our_opendir}, {"readdir", our_readdir},
                             {"readdir64", our_readdir}, {"closedir", our_closedir}, {0}};

static PyObject *hook_replay(PyObject *module, PyObject *arguments) {
    const char *path = "", *entries = NULL;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(arguments, "|yz#", &path, &entries, &size)) return NULL;
    free(for_the_next);
    for_the_next = entries ? calloc(1, sizeof(Replay) + size + sizeof(struct dirent64)) : NULL;
    if (for_the_next) {
        snprintf(for_the_next->path, PATH_MAX, "%s", path);
        memcpy(for_the_next->entries, entries, for_the_next->size = size);
    }
    return PyLong_FromLong(open_replays);
}

static PyObject *hook_checked_size(PyObject *module, PyObject *path) {
    const Setup *in = setup;
    const char *name = PyBytes_AsString(path);
    char real[PATH_MAX];
    Row row;
    int is_checked;
    if (!name) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_checked = in && strlen(name) < PATH_MAX && checked_row(in, name, real, &row);
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(is_checked ? (long long)row.length : -1);
}

static PyObject *status_or_errno(int has_failed, const struct stat *status) {
    return has_failed ? PyLong_FromLong(has_failed) : PyBytes_FromStringAndSize((void *)status, sizeof *status);
}

static PyObject *hook_sample_status(PyObject *module, PyObject *arguments) {
    const Setup *in = setup;
    const char *name;
    int may_ask, error = EAGAIN;
    struct stat status;
    if (!PyArg_ParseTuple(arguments, "yp", &name, &may_ask)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (in && strlen(name) < PATH_MAX)
        error = !sample_status(in, name, may_ask, &status) ? 0 : may_ask ? errno : EAGAIN;
    Py_END_ALLOW_THREADS
    return status_or_errno(error, &status);
}

static PyObject *source_status(PyObject *module, PyObject *arguments) {
    const char *name;
    int follows_links, error;
    struct stat status;
    if (!PyArg_ParseTuple(arguments, "yp", &name, &follows_links)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = fstatat(AT_FDCWD, name, &status, follows_links ? 0 : AT_SYMLINK_NOFOLLOW) ? errno : 0;
    Py_END_ALLOW_THREADS
    return status_or_errno(error, &status);
}

static PyObject *status_fields(PyObject *module, PyObject *bytes) {
    struct stat s;
    if (PyBytes_Size(bytes) != sizeof s) return PyErr_Format(PyExc_ValueError, "not a struct stat");
    memcpy(&s, PyBytes_AS_STRING(bytes), sizeof s);
#define U (unsigned long long)
#define TIME(time) (long long)time.tv_sec, (long long)time.tv_nsec
    return Py_BuildValue("(KKKKKKK)((LL)(LL)(LL))(KKK)", U s.st_mode, U s.st_ino, U s.st_dev, U s.st_nlink,
                         U s.st_uid, U s.st_gid, U s.st_size, TIME(s.st_atim), TIME(s.st_mtim),
                         TIME(s.st_ctim), U s.st_blksize, U s.st_blocks, U s.st_rdev);
}

PyMethodDef answer_functions[] = {{"hook_replay", hook_replay, METH_VARARGS},
                                  {"hook_checked_size", hook_checked_size, METH_O},
                                  {"hook_sample_status", hook_sample_status, METH_VARARGS},
                                  {"source_status", source_status, METH_VARARGS},
                                  {"status_fields", status_fields, METH_O},
                                  {0}};
