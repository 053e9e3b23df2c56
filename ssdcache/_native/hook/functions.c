/* What Python asks of the hook, and the two things that the hook asks of Python. */
#include "../module.h"
#include "hook.h"

#include <sys/syscall.h>

enum { BOARD_SIZE = (TALLIES_AT + TALLIES) * sizeof(Word), RUN_SIZE = 512 << 10 /* enough for its state and counters */ };

const Setup *_Atomic setup;
const void *in_the_interpreter;
_Atomic int is_worker, is_dry_run;
_Thread_local int is_loading;
_Atomic pid_t own_pid;
static const Setup *inherited;
static PyObject *start_the_filler, *spy;
static char *run_memory;
static int has_files_lock;

static int call_for_the_filler(void *nothing) {
    PyObject *result = start_the_filler ? PyObject_CallNoArgs(start_the_filler) : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return result ? 0 : -1; /* as for a signal's handler, whose exception it is */
}

int can_ask_python(void) { return Py_IsInitialized(); }

void ask_for_the_filler(void) { Py_AddPendingCall(call_for_the_filler, NULL); }

/* Only the dry run comes here. It is a copy of the process, and is ended if it hangs. */
int ask_the_spy(const char *name, char stand_in[PATH_MAX]) {
    PyGILState_STATE before = PyGILState_Ensure();
    PyObject *found = PyObject_CallFunction(spy, "y", name);
    int has_one = found && PyBytes_Check(found);
    if (has_one) snprintf(stand_in, PATH_MAX, "%s", PyBytes_AS_STRING(found));
    Py_XDECREF(found);
    PyErr_Clear();
    PyGILState_Release(before);
    if (!has_one) errno = EACCES;
    return has_one;
}

static void before_fork(void) {
    mappings_before_fork();
    if (take(&files_lock)) has_files_lock = 1;
}

static void in_parent(void) {
    if (has_files_lock) has_files_lock = 0, pthread_mutex_unlock(&files_lock);
    mappings_in_parent();
}

/* A child that goes on to `exec`, or that Python does not know of, is left alone. */
static void in_child(void) {
    files_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    position_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    has_files_lock = 0, own_pid = 0;
    inherited = atomic_exchange(&setup, NULL);
    mappings_in_child(), end_keeping_in_child();
    int listener = take_listener();
    if (listener >= 0) close(listener);
}

/* Shared memory keeps its address, so that a thread that is using it never finds it gone. The
   thread sanitizer would take the C library's `mmap` for a write. */
static int share(void *at, size_t size, int descriptor) {
    int flags = MAP_FIXED | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    return syscall(SYS_mmap, at, size, PROT_READ | PROT_WRITE, flags, descriptor, 0L) == (long)at;
}

static int share_file(void *at, size_t size, const char *path) {
    int descriptor = open(path, O_RDWR | O_CLOEXEC), is_shared = descriptor >= 0;
    if (is_shared) is_shared = share(at, size, descriptor), close(descriptor);
    return is_shared;
}

static int share_run(int descriptor) {
    struct stat status;
    if (descriptor < 0) return share(run_memory, RUN_SIZE, -1);
    return !fstat(descriptor, &status) && share(run_memory, LEAST(status.st_size, RUN_SIZE), descriptor);
}

static int prepare_once(void) {
    if (board) return 1;
    char *room = mmap(NULL, 2 * RUN_SIZE + MARKS_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return 0;
    board = (Word *)room, run_memory = room + RUN_SIZE, marks = (void *)(room + 2 * RUN_SIZE);
    generation = (void *)(marks + GENERATION_AT);
    in_the_interpreter = Py_GetVersion();
    return !pthread_atfork(before_fork, in_parent, in_child);
}

static const char *kept(const char *bytes, Py_ssize_t size) {
    char *copy = calloc(1, size + 2);
    return copy ? memcpy(copy, bytes, size) : "";
}

static PyObject *hook_start(PyObject *module, PyObject *arguments) {
    const char *roots, *excluded, *cache, *filler, *unserved, *watchers, *pins, *board_path, *marks_path;
    Py_ssize_t roots_size, excluded_size, places[1 + COUNTS];
    long long began, booted;
    unsigned long long mounts;
    int is_immutable, run;
    PyObject *starter;
    if (!PyArg_ParseTuple(arguments, "y#y#(yyyyyyy)LLKpi(nnnnnnnnn)O", &roots, &roots_size, &excluded,
                          &excluded_size, &cache, &filler, &unserved, &watchers, &pins, &board_path,
                          &marks_path, &began, &booted, &mounts, &is_immutable, &run, &places[0], &places[1],
                          &places[2], &places[3], &places[4], &places[5], &places[6], &places[7], &places[8],
                          &starter))
        return NULL;
    Setup *new = calloc(1, sizeof *new);
    if (!new || !prepare_once() || !share_file(board, BOARD_SIZE, board_path) ||
        !share_file((void *)marks, MARKS_SIZE, marks_path) || !share_run(run))
        return free(new), PyErr_SetFromErrno(PyExc_OSError);
    *new = (Setup){kept(roots, roots_size), kept(excluded, excluded_size), kept(cache, strlen(cache)),
                   kept(filler, strlen(filler)), kept(unserved, strlen(unserved)),
                   kept(watchers, strlen(watchers)), kept(pins, strlen(pins)),
                   began, booted, mounts, is_immutable};
    if (run >= 0) new->run = (Word *)(run_memory + places[0]);
    for (int count = 0; count < COUNTS; count++)
        new->counts[count] = (Word *)(run_memory + places[1 + count]);
    Py_XSETREF(start_the_filler, Py_NewRef(starter));
    if (setup && strcmp(setup->filler, filler)) forget_files();
    own_pid = getpid();
    setup = new;
    forget_folders();
    Py_RETURN_NONE;
}

static PyObject *hook_stop(PyObject *module, PyObject *nothing) {
    if (!setup) Py_RETURN_NONE;
    end_keeping(), drop_mappings();
    for (int descriptor = 0; descriptor <= highest_tracked(); descriptor++) track(descriptor, NULL);
    forget_files();
    setup = NULL;
    share(board, BOARD_SIZE, -1), share((void *)marks, MARKS_SIZE, -1), share(run_memory, RUN_SIZE, -1);
    Py_CLEAR(start_the_filler);
    Py_RETURN_NONE;
}

static PyObject *hook_after_fork(PyObject *module, PyObject *nothing) {
    if (board) own_pid = getpid();
    if (!setup) setup = inherited;
    inherited = NULL;
    watch_again();
    Py_RETURN_NONE;
}

static PyObject *hook_libraries(PyObject *module, PyObject *nothing) {
    if (setup) hook_new_libraries();
    Py_RETURN_NONE;
}

static PyObject *hook_loading(PyObject *module, PyObject *arguments) {
    int thread, process;
    if (!PyArg_ParseTuple(arguments, "pp", &thread, &process)) return NULL;
    is_loading = thread, is_worker = process;
    Py_RETURN_NONE;
}

static PyObject *hook_end_batch(PyObject *module, PyObject *nothing) {
    end_keeping();
    if (!copied_files) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    end_batch(setup);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *hook_has_files(PyObject *module, PyObject *nothing) {
    int has_one = has_mappings();
    for (int descriptor = highest_tracked(); descriptor >= 0; descriptor--) has_one |= is_tracked(descriptor);
    return PyBool_FromLong(has_one);
}

static PyObject *hook_is_locked(PyObject *module, PyObject *arguments) {
    const char *path;
    unsigned long long version;
    if (!PyArg_ParseTuple(arguments, "yK", &path, &version)) return NULL;
    return PyBool_FromLong(is_locked(path, version));
}

static PyObject *hook_dry_run(PyObject *module, PyObject *function) {
    Py_XSETREF(spy, Py_NewRef(function));
    is_dry_run = 1;
    Py_RETURN_NONE;
}

static PyObject *hook_open(PyObject *module, PyObject *arguments) {
    const char *path;
    int folder, flags, mode, descriptor;
    if (!PyArg_ParseTuple(arguments, "iyii", &folder, &path, &flags, &mode)) return NULL;
    do {
        Py_BEGIN_ALLOW_THREADS
        descriptor = our_openat(folder, path, flags | O_CLOEXEC, mode);
        Py_END_ALLOW_THREADS
    } while (descriptor < 0 && errno == EINTR && !PyErr_CheckSignals());
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromLong(descriptor < 0 ? -errno : descriptor);
}

static PyObject *hook_adopt_copy(PyObject *module, PyObject *arguments) {
    const char *path;
    int descriptor;
    long long size;
    unsigned long long version;
    if (!PyArg_ParseTuple(arguments, "iyLK", &descriptor, &path, &size, &version)) return NULL;
    File *file = setup ? new_file(path, size, version) : NULL;
    if (file) adopt_copy(descriptor, file, IN_MEMORY);
    let_go(file);
    Py_RETURN_NONE;
}

static PyObject *hook_will_change(PyObject *module, PyObject *arguments) {
    const char *path;
    int is_in_place;
    if (!PyArg_ParseTuple(arguments, "yp", &path, &is_in_place)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    will_change(AT_FDCWD, path, is_in_place);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *hook_count(PyObject *module, PyObject *nothing) {
    Py_BEGIN_ALLOW_THREADS
    count_mappings();
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(read_here);
}

static PyObject *hook_listener(PyObject *module, PyObject *nothing) {
    return PyLong_FromLong(take_listener());
}

static PyObject *hook_keep_the_filler(PyObject *module, PyObject *nothing) {
    Py_BEGIN_ALLOW_THREADS
    keep_the_filler(setup);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *hook_recall_mappings(PyObject *module, PyObject *arguments) {
    Py_buffer word;
    int lock_file;
    if (!PyArg_ParseTuple(arguments, "w*i", &word, &lock_file)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (word.len == sizeof *generation) recall_mappings(word.buf, lock_file);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&word);
    Py_RETURN_NONE;
}

static PyObject *hook_fresh_copy(PyObject *module, PyObject *arguments) {
    const Setup *in = setup;
    const char *path;
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "y", &path)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    descriptor = in ? fresh_copy(in, path, O_CLOEXEC, 0) : -1;
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(descriptor);
}

static PyObject *hook_copy_of(PyObject *module, PyObject *arguments) {
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
    File *file = tracked(descriptor, NULL);
    PyObject *found = file && file->holding != SOURCE
                          ? Py_BuildValue("yK", file->path, (unsigned long long)file->version)
                          : Py_NewRef(Py_None);
    let_go(file);
    return found;
}

static PyObject *hook_copied(PyObject *module, PyObject *nothing) {
    return PyLong_FromLongLong(copied_bytes);
}

PyMethodDef hook_functions[] = {
    {"hook_start", hook_start, METH_VARARGS},
    {"hook_stop", hook_stop, METH_NOARGS},
    {"hook_after_fork", hook_after_fork, METH_NOARGS},
    {"hook_libraries", hook_libraries, METH_NOARGS},
    {"hook_loading", hook_loading, METH_VARARGS},
    {"hook_end_batch", hook_end_batch, METH_NOARGS},
    {"hook_has_files", hook_has_files, METH_NOARGS},
    {"hook_is_locked", hook_is_locked, METH_VARARGS},
    {"hook_dry_run", hook_dry_run, METH_O},
    {"hook_open", hook_open, METH_VARARGS},
    {"hook_adopt_copy", hook_adopt_copy, METH_VARARGS},
    {"hook_will_change", hook_will_change, METH_VARARGS},
    {"hook_count", hook_count, METH_NOARGS},
    {"hook_listener", hook_listener, METH_NOARGS},
    {"hook_keep_the_filler", hook_keep_the_filler, METH_NOARGS},
    {"hook_recall_mappings", hook_recall_mappings, METH_VARARGS},
    {"hook_fresh_copy", hook_fresh_copy, METH_VARARGS},
    {"hook_copy_of", hook_copy_of, METH_VARARGS},
    {"hook_copied", hook_copied, METH_NOARGS},
    {0}};
