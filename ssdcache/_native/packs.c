/* Copying a batch of hits out of their packs. `Packs.read` does the same for one. */
#include "module.h"

#include <unistd.h>

#include "hash.h"
#include "row.h"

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

static PyObject *copy_hits(PyObject *module, PyObject *arguments) {
    Py_buffer items, packs, memory;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", &items, &packs, &memory)) return NULL;
    size_t count = items.len / sizeof(Item);
    int are_sound = packs.len / sizeof(int) == count;
    Py_BEGIN_ALLOW_THREADS;
    are_sound = are_sound && copy(items.buf, packs.buf, count, memory.buf, memory.len);
    Py_END_ALLOW_THREADS;
    PyBuffer_Release(&items), PyBuffer_Release(&packs), PyBuffer_Release(&memory);
    return PyBool_FromLong(are_sound);
}

PyMethodDef pack_functions[] = {{"copy_hits", copy_hits, METH_VARARGS, NULL}, {NULL}};
