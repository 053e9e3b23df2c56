/* Copying a batch of hits out of their packs. `Packs.read` does the same for one. */
#include "module.h"

#include <unistd.h>

enum { PACK, LENGTH, CHECKSUM, OFFSET = 5 }; /* the fields of an Entry */
enum { GROUP = 16 }; /* files; each group is hashed while it is still in the CPU's cache */

typedef struct {
    int descriptor, is_read;
    size_t start, length, offset;
    unsigned long long checksum;
} Hit;

static int parse(Hit *hit, PyObject *entry, PyObject *descriptors) {
    if (PyTuple_Size(entry) <= OFFSET) return PyErr_SetString(PyExc_TypeError, "not an entry"), 0;
    PyObject *descriptor = PyDict_GetItemWithError(descriptors, PyTuple_GET_ITEM(entry, PACK));
    hit->descriptor = descriptor ? PyLong_AsLong(descriptor) : -1;
    hit->length = PyLong_AsSize_t(PyTuple_GET_ITEM(entry, LENGTH));
    hit->offset = PyLong_AsSize_t(PyTuple_GET_ITEM(entry, OFFSET));
    hit->checksum = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, CHECKSUM));
    return !PyErr_Occurred();
}

/* Return a hit's slice of the memory, or None if it was not read or fails its checksum. */
static PyObject *checked(const Hit *hit, PyObject *memory, PyObject *hash) {
    if (!hit->is_read) Py_RETURN_NONE;
    PyObject *piece = PySequence_GetSlice(memory, hit->start, hit->start + hit->length);
    PyObject *found = piece ? PyObject_CallOneArg(hash, piece) : NULL;
    int is_sound = found && PyLong_AsUnsignedLongLong(found) == hit->checksum;
    Py_XDECREF(found);
    if (is_sound) return piece;
    Py_XDECREF(piece);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *copy_hits(PyObject *module, PyObject *arguments) {
    PyObject *entries, *descriptors, *memory, *hash;
    Py_buffer view;
    if (!PyArg_ParseTuple(arguments, "O!O!OO", &PyTuple_Type, &entries, &PyDict_Type, &descriptors,
                          &memory, &hash) ||
        PyObject_GetBuffer(memory, &view, PyBUF_WRITABLE) < 0)
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(entries);
    PyObject *pieces = PyList_New(count);
    size_t used = 0;
    for (Py_ssize_t first = 0; pieces && first < count; first += GROUP) {
        Hit hits[GROUP];
        int size = 0;
        for (; size < GROUP && first + size < count; size++) {
            Hit *hit = &hits[size];
            if (!parse(hit, PyTuple_GET_ITEM(entries, first + size), descriptors)) break;
            hit->start = used, hit->is_read = hit->length <= view.len - used;
            if (hit->is_read) used += hit->length;
        }
        Py_BEGIN_ALLOW_THREADS;
        for (Hit *hit = hits; hit < hits + size; hit++)
            hit->is_read = hit->is_read && pread(hit->descriptor, (char *)view.buf + hit->start,
                                                 hit->length, hit->offset) == (ssize_t)hit->length;
        Py_END_ALLOW_THREADS;
        for (int i = 0; i < size && !PyErr_Occurred(); i++)
            PyList_SET_ITEM(pieces, first + i, checked(&hits[i], memory, hash));
        if (PyErr_Occurred()) Py_CLEAR(pieces);
    }
    PyBuffer_Release(&view);
    return pieces;
}

PyMethodDef pack_functions[] = {{"copy_hits", copy_hits, METH_VARARGS, NULL}, {NULL}};
