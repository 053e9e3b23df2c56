/* The crew and its ports as Python objects. `_loops.pyi` describes them. */
#include "module.h"

#include <unistd.h>

#include "crew.h"

typedef struct {
    PyObject_HEAD
    char *data;
    Py_ssize_t size;
} BytesObject;

typedef struct {
    PyObject_HEAD
    pid_t pid; /* in a forked child the mutex may be held for ever, so nothing is touched */
    Crew *crew;
    Port *port; /* of a port */
} Object;

static int is_ours(const Object *self) { return self->pid == getpid(); }

static int get_buffer(BytesObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->size, 1, flags);
}

static void free_bytes(BytesObject *self) {
    free(self->data);
    PyObject_Free(self);
}

static PyTypeObject bytes_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ssdcache._native.Bytes",
    .tp_basicsize = sizeof(BytesObject),
    .tp_dealloc = (destructor)free_bytes,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)get_buffer, NULL},
};

/* Return a view that owns a file's data. */
static PyObject *take_data(File *file) {
    if (!file->data) Py_RETURN_NONE;
    BytesObject *owner = PyObject_New(BytesObject, &bytes_type);
    if (!owner) return NULL;
    owner->data = file->data, owner->size = file->size, file->data = NULL;
    PyObject *view = PyMemoryView_FromObject((PyObject *)owner);
    Py_DECREF(owner);
    return view;
}

static void free_object(Object *self) {
    if (is_ours(self)) self->port ? port_free(self->port) : crew_release(self->crew);
    PyObject_Free(self);
}

static Mounts *mounts_of(PyObject *ways) {
    Mounts *mounts = calloc(1, sizeof *mounts + PyDict_GET_SIZE(ways) * sizeof(Mount));
    if (!mounts) return (Mounts *)PyErr_NoMemory();
    mounts->users = 1;
    PyObject *device, *way;
    int recheck, is_direct;
    for (Py_ssize_t at = 0;
         PyDict_Next(ways, &at, &device, &way) && PyArg_ParseTuple(way, "ip", &recheck, &is_direct);)
        mounts->mounts[mounts->count++] =
            (Mount){PyLong_AsUnsignedLongLong(device), recheck, is_direct};
    return mounts;
}

static PyObject *submit(Object *self, PyObject *arguments) {
    PyObject *files, *ways;
    Mounts *mounts;
    int follows_links;
    if (!PyArg_ParseTuple(arguments, "O!O!p", &PyList_Type, &files, &PyDict_Type, &ways,
                          &follows_links) ||
        !(mounts = mounts_of(ways)))
        return NULL;
    Jobs jobs = {0};
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(files) && !PyErr_Occurred(); i++) {
        long long ticket, largest;
        const char *path;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(files, i), "LyL", &ticket, &path, &largest)) break;
        Job *job = calloc(1, sizeof *job + strlen(path) + 1);
        if (!job) {
            PyErr_NoMemory();
            break;
        }
        job->port = self->port, job->ticket = ticket, job->mounts = mounts, mounts->users++;
        job->file = (File){.path = strcpy(job->path, path),
                           .follows_links = follows_links,
                           .largest = largest,
                           .mounts = mounts->mounts,
                           .mount_count = mounts->count};
        jobs_add(&jobs, job);
    }
    if (!PyErr_Occurred() && is_ours(self)) crew_submit(self->crew, &jobs);
    jobs_free(&jobs);
    mounts_release(mounts);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *submit_range(Object *self, PyObject *arguments) {
    long long ticket, start, length, total;
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "LiLLL", &ticket, &descriptor, &start, &length, &total)) return NULL;
    Job *job = calloc(1, sizeof *job);
    if (!job) return PyErr_NoMemory();
    job->port = self->port, job->ticket = ticket;
    job->file = (File){.range = {descriptor, start, total}, .largest = length};
    Jobs jobs = {0};
    jobs_add(&jobs, job);
    if (is_ours(self)) crew_submit(self->crew, &jobs);
    jobs_free(&jobs);
    Py_RETURN_NONE;
}

static PyObject *take(Object *self, PyObject *argument) {
    double timeout = PyFloat_AsDouble(argument);
    Jobs done = {0};
    if (PyErr_Occurred()) return NULL;
    if (is_ours(self)) {
        Py_BEGIN_ALLOW_THREADS;
        done = port_take(self->port, timeout);
        Py_END_ALLOW_THREADS;
    }
    PyObject *results = PyList_New(done.count);
    Py_ssize_t number = 0;
    for (Job *job = done.first; results && job; job = job->next) {
        PyObject *result = Py_BuildValue(
            "LiLdLKKN", (long long)job->ticket, job->file.outcome, (long long)job->asked,
            job->seconds, (long long)job->file.size, (unsigned long long)job->file.version,
            (unsigned long long)job->file.checksum, take_data(&job->file));
        if (result)
            PyList_SET_ITEM(results, number++, result);
        else
            Py_CLEAR(results);
    }
    jobs_free(&done);
    return results;
}

static PyObject *gather(Object *self, PyObject *arguments) {
    int count;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "id", &count, &timeout)) return NULL;
    if (is_ours(self)) {
        Py_BEGIN_ALLOW_THREADS;
        port_gather(self->port, count, timeout);
        Py_END_ALLOW_THREADS;
    }
    Py_RETURN_NONE;
}

static PyObject *wake(Object *self, PyObject *unused) {
    if (is_ours(self)) port_wake(self->port);
    Py_RETURN_NONE;
}

static PyObject *cancel(Object *self, PyObject *argument) {
    long long ticket = PyLong_AsLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (is_ours(self)) port_cancel(self->port, ticket);
    Py_RETURN_NONE;
}

static PyObject *running(Object *self, PyObject *unused) {
    if (!is_ours(self)) return PyList_New(0);
    /* Copied first: making an object may collect a port, which takes the mutex. */
    pthread_mutex_lock(&self->crew->mutex);
    Job *copies = malloc((self->crew->running.count + 1) * sizeof(Job)), *end = copies;
    for (Job *job = self->crew->running.first; copies && job; job = job->next)
        if (job->port == self->port) {
            end->file.size = job->file.size;
            if (end->file.size > job->file.largest) end->file.size = 0;
            end->ticket = job->ticket, end++->began = job->began;
        }
    pthread_mutex_unlock(&self->crew->mutex);
    PyObject *pairs = copies ? PyList_New(end - copies) : PyErr_NoMemory();
    for (Job *job = copies; pairs && job < end; job++) {
        PyObject *pair =
            Py_BuildValue("LdL", (long long)job->ticket, job->began, (long long)job->file.size);
        if (pair)
            PyList_SET_ITEM(pairs, job - copies, pair);
        else
            Py_CLEAR(pairs);
    }
    free(copies);
    return pairs;
}

static PyTypeObject port_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ssdcache._native.Port",
    .tp_basicsize = sizeof(Object),
    .tp_dealloc = (destructor)free_object,
    .tp_methods = (PyMethodDef[]){{"submit", (PyCFunction)submit, METH_VARARGS, NULL},
                                  {"submit_range", (PyCFunction)submit_range, METH_VARARGS, NULL},
                                  {"gather", (PyCFunction)gather, METH_VARARGS, NULL},
                                  {"take", (PyCFunction)take, METH_O, NULL},
                                  {"wake", (PyCFunction)wake, METH_NOARGS, NULL},
                                  {"cancel", (PyCFunction)cancel, METH_O, NULL},
                                  {"running", (PyCFunction)running, METH_NOARGS, NULL},
                                  {NULL}},
};

static PyObject *new_crew(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    double idle;
    if (!PyArg_ParseTuple(arguments, "d", &idle)) return NULL;
    Object *self = (Object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->crew = crew_new(idle))) return Py_DECREF(self), PyErr_NoMemory();
    self->pid = getpid();
    return (PyObject *)self;
}

static PyObject *new_port(Object *crew, PyObject *unused) {
    if (!is_ours(crew)) return PyErr_Format(PyExc_RuntimeError, "it is process %d's", crew->pid);
    Object *self = (Object *)PyType_GenericAlloc(&port_type, 0);
    if (!self) return NULL;
    if (!(self->port = port_new(crew->crew))) return Py_DECREF(self), PyErr_NoMemory();
    self->pid = crew->pid, self->crew = crew->crew;
    return (PyObject *)self;
}

static PyObject *load(Object *self, PyObject *unused) {
    int queued = 0, running = 0;
    if (is_ours(self)) {
        pthread_mutex_lock(&self->crew->mutex);
        queued = self->crew->queued.count, running = self->crew->running.count;
        pthread_mutex_unlock(&self->crew->mutex);
    }
    return Py_BuildValue("ii", queued, running);
}

static PyObject *set_width(Object *self, PyObject *argument) {
    int width = PyLong_AsLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (is_ours(self) && !crew_set_width(self->crew, width)) {
        Py_BEGIN_ALLOW_THREADS;
        crew_run_one(self->crew);
        Py_END_ALLOW_THREADS;
    }
    Py_RETURN_NONE;
}

static PyTypeObject crew_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ssdcache._native.Crew",
    .tp_basicsize = sizeof(Object),
    .tp_new = new_crew,
    .tp_dealloc = (destructor)free_object,
    .tp_methods = (PyMethodDef[]){{"port", (PyCFunction)new_port, METH_NOARGS, NULL},
                                  {"load", (PyCFunction)load, METH_NOARGS, NULL},
                                  {"set_width", (PyCFunction)set_width, METH_O, NULL},
                                  {NULL}},
};

int add_reader_types(PyObject *module) {
    if (PyType_Ready(&bytes_type) < 0 || PyModule_AddType(module, &port_type) < 0) return -1;
    return PyModule_AddType(module, &crew_type);
}
