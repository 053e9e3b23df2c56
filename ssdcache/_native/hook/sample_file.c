/* A sample's small file in this process's own memory, where Python's `open` would have a FileIO.

   That costs a third of what a descriptor does. It turns into a copy with a descriptor as soon as
   more is needed of it than its bytes. All of this runs with the GIL. */
#include "../module.h"
#include "hook.h"

#include <structmember.h>

typedef struct SampleFile {
    PyObject_HEAD
    void *of_its_base[2];
    PyObject *name;
    PyObject *path, *data; /* until it has a descriptor or is closed, and so long it is in the list */
    PyObject *real;        /* from then on a FileIO, or null if it is closed */
    Py_ssize_t position;
    uint64_t version;
    pthread_t opener;
    struct SampleFile *next, **link;
} SampleFile;

static PyTypeObject *sample_file_type;
static PyObject *file_io;
static SampleFile *in_memory;

static void leave_memory(SampleFile *self) {
    if (self->next) self->next->link = self->link;
    *self->link = self->next;
    Py_CLEAR(self->data);
    Py_CLEAR(self->path);
}

static int give_a_descriptor(SampleFile *self) {
    Py_ssize_t size = PyBytes_GET_SIZE(self->data);
    int descriptor = descriptor_of(PyBytes_AS_STRING(self->data), size);
    if (descriptor < 0) return PyErr_SetFromErrno(PyExc_OSError), 0;
    PyObject *real = PyObject_CallFunction(file_io, "i", descriptor);
    if (!real) return close(descriptor), 0;
    if (!self->data) { /* another thread came in between */
        Py_XDECREF(PyObject_CallMethod(real, "close", NULL));
        return Py_DECREF(real), !PyErr_Occurred();
    }
    File *copy = setup ? new_file(PyBytes_AS_STRING(self->path), size, self->version) : NULL;
    lseek(descriptor, self->position, SEEK_SET);
    if (copy) adopt_copy(descriptor, copy, IN_MEMORY);
    let_go(copy);
    self->real = real;
    return leave_memory(self), 1;
}

static int is_current(const SampleFile *self) {
    return self->data &&
           !(setup && is_outdated(&(File){.path = PyBytes_AS_STRING(self->path), .version = self->version}));
}

static PyObject *refuse(void) { return PyErr_Format(PyExc_ValueError, "I/O operation on closed file"); }

static PyObject *pass_on(SampleFile *self, const char *name, PyObject *arguments) {
    if (self->data && !give_a_descriptor(self)) return NULL;
    PyObject *method = self->real ? PyObject_GetAttrString(self->real, name) : refuse();
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    Py_XDECREF(method);
    return result;
}

static Py_ssize_t left_in(const SampleFile *self) {
    return MOST(0, PyBytes_GET_SIZE(self->data) - self->position);
}

static PyObject *file_readall(SampleFile *self, PyObject *nothing) {
    if (!is_current(self)) return pass_on(self, "readall", NULL);
    Py_ssize_t size = left_in(self), whole = PyBytes_GET_SIZE(self->data);
    self->position += size;
    if (size == whole) return Py_NewRef(self->data);
    return PyBytes_FromStringAndSize(PyBytes_AS_STRING(self->data) + whole - size, size);
}

static PyObject *file_readinto(SampleFile *self, PyObject *arguments) {
    Py_buffer into;
    if (!PyArg_ParseTuple(arguments, "w*:readinto", &into)) return NULL;
    Py_ssize_t size = is_current(self) ? LEAST(into.len, left_in(self)) : -1;
    if (size > 0) memcpy(into.buf, PyBytes_AS_STRING(self->data) + self->position, size), self->position += size;
    PyBuffer_Release(&into);
    return size < 0 ? pass_on(self, "readinto", arguments) : PyLong_FromSsize_t(size);
}

static PyObject *file_seek(SampleFile *self, PyObject *arguments) {
    int offset, whence = SEEK_SET;
    if (PyArg_ParseTuple(arguments, "i|i", &offset, &whence) && (unsigned)whence <= SEEK_END && is_current(self)) {
        int64_t from[] = {0, self->position, PyBytes_GET_SIZE(self->data)}, to = from[whence] + offset;
        if (0 <= to && to <= INT_MAX) return PyLong_FromSsize_t(self->position = to);
    }
    PyErr_Clear();
    return pass_on(self, "seek", arguments);
}

static PyObject *file_tell(SampleFile *self, PyObject *nothing) {
    return self->data ? PyLong_FromSsize_t(self->position) : pass_on(self, "tell", NULL);
}

static PyObject *file_fileno(SampleFile *self, PyObject *nothing) { return pass_on(self, "fileno", NULL); }

static PyObject *file_can(SampleFile *self, PyObject *nothing) {
    return self->data || self->real ? Py_NewRef(Py_True) : refuse();
}

static PyObject *file_flush(SampleFile *self, PyObject *nothing) {
    return self->data || self->real ? Py_NewRef(Py_None) : refuse();
}

static PyObject *file_close(SampleFile *self, PyObject *nothing) {
    PyObject *real = self->real, *path = Py_XNewRef(self->path);
    self->real = NULL;
    if (path) leave_memory(self);
    if (path && is_locked(PyBytes_AS_STRING(path), self->version)) { /* end the lock, as without us */
        Py_BEGIN_ALLOW_THREADS
        int source = open(PyBytes_AS_STRING(path), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        if (source >= 0) close(source);
        Py_END_ALLOW_THREADS
    }
    PyObject *result = real ? PyObject_CallMethod(real, "close", NULL) : Py_NewRef(Py_None);
    Py_XDECREF(real);
    Py_XDECREF(path);
    return result;
}

static PyObject *is_closed(SampleFile *self, void *nothing) { return PyBool_FromLong(!self->data && !self->real); }
static PyObject *mode(PyObject *self, void *nothing) { return PyUnicode_FromString("rb"); }
static PyObject *closefd(PyObject *self, void *nothing) { Py_RETURN_TRUE; }

static PyMethodDef methods[] = {{"readall", (PyCFunction)file_readall, METH_NOARGS},
                                {"readinto", (PyCFunction)file_readinto, METH_VARARGS},
                                {"seek", (PyCFunction)file_seek, METH_VARARGS},
                                {"tell", (PyCFunction)file_tell, METH_NOARGS},
                                {"fileno", (PyCFunction)file_fileno, METH_NOARGS},
                                {"readable", (PyCFunction)file_can, METH_NOARGS},
                                {"seekable", (PyCFunction)file_can, METH_NOARGS},
                                {"flush", (PyCFunction)file_flush, METH_NOARGS},
                                {"close", (PyCFunction)file_close, METH_NOARGS},
                                {0}};
static PyGetSetDef properties[] = {{"closed", (getter)is_closed}, {"mode", mode}, {"closefd", closefd}, {0}};
static PyMemberDef members[] = {{"name", T_OBJECT_EX, offsetof(SampleFile, name)}, {0}};

/* Python's own deallocator closes it, and lets go of its name. */
static PyType_Spec specification = {
    "ssdcache._native.SampleFile", sizeof(SampleFile), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_methods, methods}, {Py_tp_getset, properties}, {Py_tp_members, members}, {0}}};

static PyObject *contents_of(const Setup *in, const char *name, Row *row) {
    int is_there;
    Py_BEGIN_ALLOW_THREADS
    begin_keeping(in);
    is_there = fresh_row(in, name, 0, row) && row->length && row->length <= MIB;
    Py_END_ALLOW_THREADS
    PyObject *data = is_there ? PyBytes_FromStringAndSize(NULL, row->length) : NULL;
    if (data) {
        Py_BEGIN_ALLOW_THREADS
        is_there = read_packed(in, name, row, PyBytes_AS_STRING(data));
        Py_END_ALLOW_THREADS
    }
    pause_keeping();
    if (!is_there) Py_CLEAR(data);
    return data;
}

static PyObject *open_sample_file(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    const Setup *in = setup;
    char name[PATH_MAX];
    PyObject *encoded, *data;
    Row row;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "it takes a path and a name");
    if (!in || is_dry_run || !PyUnicode_FSConverter(arguments[0], &encoded)) return PyErr_Clear(), Py_NewRef(Py_None);
    int is_under_a_root = locate_plain(in, PyBytes_AS_STRING(encoded), name);
    Py_DECREF(encoded);
    if (!is_under_a_root || !(data = contents_of(in, name, &row))) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *path = PyBytes_FromString(name);
    SampleFile *self = path ? (SampleFile *)PyType_GenericAlloc(sample_file_type, 0) : NULL;
    if (!self) return Py_XDECREF(path), Py_DECREF(data), NULL;
    self->name = Py_NewRef(arguments[1]), self->path = path, self->data = data;
    self->version = row.version, self->opener = pthread_self();
    if ((self->next = in_memory)) in_memory->link = &self->next;
    *(self->link = &in_memory) = self;
    return (PyObject *)self;
}

static PyObject *give_descriptors(PyObject *module, PyObject *nothing) {
    for (SampleFile *file = in_memory; file;) {
        if (!Py_REFCNT(file) || !pthread_equal(file->opener, pthread_self())) {
            file = file->next;
            continue;
        }
        Py_INCREF(file);
        int has_one = give_a_descriptor(file);
        Py_DECREF(file);
        if (!has_one) return NULL;
        file = in_memory;
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"open_sample_file", (PyCFunction)(void *)open_sample_file, METH_FASTCALL},
                                  {"give_descriptors", give_descriptors, METH_NOARGS},
                                  {0}};

int add_sample_file(PyObject *module) {
    PyObject *io = PyImport_ImportModule("_io");
    PyObject *base = io ? PyObject_GetAttrString(io, "_RawIOBase") : NULL;
    if (base && ((PyTypeObject *)base)->tp_basicsize > (Py_ssize_t)offsetof(SampleFile, name))
        PyErr_SetString(PyExc_ImportError, "this Python's raw files have an unknown layout");
    else if (base && (file_io = PyObject_GetAttrString(io, "FileIO")))
        sample_file_type = (PyTypeObject *)PyType_FromSpecWithBases(&specification, base);
    Py_XDECREF(base);
    Py_XDECREF(io);
    return !sample_file_type || PyModule_AddType(module, sample_file_type) || PyModule_AddFunctions(module, functions);
}
