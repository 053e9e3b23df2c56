/* A batch of hits, from the rows that `find_items` gave. `read_hits` does the same one by one. */
#include "module.h"

#include <unistd.h>

#include "hash.h"
#include "row.h"

enum { PACKED = 1, OVERFLOWED = 2 };

static int note_pack(PyObject *packs, const Row *row) {
    PyObject *pack = PyLong_FromUnsignedLongLong(row->pack), *kind = PyLong_FromLong(row->kind);
    int is_noted = pack && kind && !PyDict_SetItem(packs, pack, kind);
    Py_XDECREF(pack);
    Py_XDECREF(kind);
    return is_noted;
}

static PyObject *survey(PyObject *module, PyObject *arguments) {
    Py_buffer found;
    unsigned long long since, until, size = 0;
    if (!PyArg_ParseTuple(arguments, "y*KK", &found, &since, &until)) return NULL;
    PyObject *packs = PyDict_New();
    int are_fresh = 1, has_unread = 0;
    for (size_t i = 0; packs && i < found.len / sizeof(Item); i++) {
        const Row *row = &((const Item *)found.buf)[i].row;
        int is_packed = row->kind == PACKED || row->kind == OVERFLOWED;
        are_fresh &= is_packed && since <= row->checked && row->checked <= until;
        has_unread |= row->unread != 0, size += row->length;
        if (!note_pack(packs, row)) Py_CLEAR(packs);
    }
    PyBuffer_Release(&found);
    return Py_BuildValue("iiKN", are_fresh, has_unread, size, packs);
}

static int copy(const Item *items, const int *packs, size_t count, char *to, size_t room) {
    for (size_t i = 0; i < count; i++) {
        const Row *row = &items[i].row;
        if (row->length > room ||
            pread(packs[i], to, row->length, row->offset) != (ssize_t)row->length ||
            xxh3(to, row->length) != row->checksum)
            return 0;
        to += row->length, room -= row->length;
    }
    return 1;
}

/* Return the descriptor of each item's pack, or -1 where there is none. */
static int *descriptors_of(const Item *items, size_t count, PyObject *by_pack) {
    int *descriptors = PyMem_Calloc(count + 1, sizeof(int));
    if (!descriptors) return (int *)PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *pack = PyLong_FromUnsignedLongLong(items[i].row.pack);
        PyObject *descriptor = pack ? PyDict_GetItemWithError(by_pack, pack) : NULL;
        descriptors[i] = descriptor ? PyLong_AsLong(descriptor) : -1;
        Py_XDECREF(pack);
    }
    return descriptors;
}

static PyObject *copy_hits(PyObject *module, PyObject *arguments) {
    Py_buffer found, memory;
    PyObject *by_pack;
    if (!PyArg_ParseTuple(arguments, "y*O!w*", &found, &PyDict_Type, &by_pack, &memory)) return NULL;
    size_t count = found.len / sizeof(Item);
    int *packs = descriptors_of(found.buf, count, by_pack), are_sound = 0;
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS;
        are_sound = copy(found.buf, packs, count, memory.buf, memory.len);
        Py_END_ALLOW_THREADS;
    }
    PyMem_Free(packs);
    PyBuffer_Release(&found), PyBuffer_Release(&memory);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(are_sound);
}

PyMethodDef pack_functions[] = {
    {"survey", survey, METH_VARARGS, NULL},
    {"copy_hits", copy_hits, METH_VARARGS, NULL},
    {NULL},
};
