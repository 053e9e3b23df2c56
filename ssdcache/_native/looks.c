/* A *look* is one `stat` or listing in a thread of its own, which never takes the GIL. */
#define _GNU_SOURCE 1
#include "module.h"

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "thread.h"
#include "version.h"

enum { BUFFER = 32 << 10, SIGNALS_EVERY = 50000000 /* ns */ };

typedef struct {
    _Atomic int users, is_done;
    sem_t done;
    int has_failed, is_link;
    struct stat status;
    struct timespec ended;
    char *entries; /* as getdents64 gives them */
    size_t size, most;
    char path[];
} Look;

static void let_go(Look *look) {
    if (--look->users) return;
    free(look->entries);
    free(look);
}

static int list(Look *look, int folder) {
    for (long more = 1; more; look->size += more) {
        char *grown = look->size <= look->most ? realloc(look->entries, look->size + BUFFER) : NULL;
        if (!grown) return -1;
        look->entries = grown;
        if ((more = syscall(SYS_getdents64, folder, grown + look->size, BUFFER)) < 0) return -1;
    }
    return 0;
}

static void *work(void *given) {
    Look *look = given;
    if (look->most) {
        int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC, folder = open(look->path, flags | O_NOFOLLOW);
        if ((look->is_link = folder < 0)) folder = open(look->path, flags);
        look->has_failed = folder < 0 || fstat(folder, &look->status) || list(look, folder);
        if (folder >= 0) close(folder);
    } else
        look->has_failed = stat(look->path, &look->status);
    clock_gettime(CLOCK_MONOTONIC, &look->ended);
    look->is_done = 1;
    sem_post(&look->done);
    let_go(look);
    return NULL;
}

static void release(PyObject *capsule) { let_go(PyCapsule_GetPointer(capsule, "look")); }

static PyObject *look_start(PyObject *module, PyObject *arguments) {
    const char *path;
    Py_ssize_t most;
    pthread_t thread;
    if (!PyArg_ParseTuple(arguments, "yn", &path, &most)) return NULL;
    Look *look = calloc(1, sizeof *look + strlen(path) + 1);
    PyObject *capsule = look ? PyCapsule_New(look, "look", release) : PyErr_NoMemory();
    if (!capsule) return free(look), NULL;
    strcpy(look->path, path);
    look->most = most, look->users = 2;
    sem_init(&look->done, 0, 0);
    if (start_thread(&thread, work, look))
        pthread_detach(thread);
    else
        look->users = look->has_failed = look->is_done = 1;
    return capsule;
}

static PyObject *look_is_done(PyObject *module, PyObject *capsule) {
    Look *look = PyCapsule_GetPointer(capsule, "look");
    return look ? PyBool_FromLong(look->is_done) : NULL;
}

static PyObject *look_outcome(PyObject *module, PyObject *capsule) {
    Look *look = PyCapsule_GetPointer(capsule, "look");
    while (look && !look->is_done) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += SIGNALS_EVERY;
        until.tv_sec += until.tv_nsec / BILLION, until.tv_nsec %= BILLION;
        Py_BEGIN_ALLOW_THREADS
        sem_timedwait(&look->done, &until);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals()) return NULL;
    }
    if (!look) return NULL;
    if (look->has_failed) Py_RETURN_NONE;
    return Py_BuildValue("Ky#y#NL", (unsigned long long)mounted_version(stamp_of(&look->status)),
                         &look->status, (Py_ssize_t)sizeof look->status, look->entries ?: "",
                         (Py_ssize_t)look->size, PyBool_FromLong(look->is_link),
                         (long long)NANOSECONDS(look->ended));
}

PyMethodDef look_functions[] = {{"look_start", look_start, METH_VARARGS},
                                {"look_is_done", look_is_done, METH_O},
                                {"look_outcome", look_outcome, METH_O},
                                {0}};
