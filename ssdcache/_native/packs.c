/* A batch of hits, from the rows that `find_items` gave, and the names that a pack lists. */
#include "module.h"

#include <unistd.h>

#include "hash.h"
#include "row.h"
#include "thread.h"

enum { WORTH_A_THREAD = 2 << 20 }; /* bytes, which take ten times as long as starting one */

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
        are_fresh &= is_packed && is_fresh(row, since, until);
        has_unread |= row->unread != 0, size += row->length;
        if (!note_pack(packs, row)) Py_CLEAR(packs);
    }
    PyBuffer_Release(&found);
    return Py_BuildValue("iiKN", are_fresh, has_unread, size, packs);
}

typedef struct {
    const Row *row;
    int pack; /* its descriptor */
    char *to;
} Hit;

typedef struct {
    Hit *hits;
    size_t count;
    _Atomic size_t next;
    _Atomic int has_failed;
} Work;

static void *copy(void *argument) {
    Work *work = argument;
    for (size_t i; !work->has_failed && (i = work->next++) < work->count;) {
        const Hit *hit = &work->hits[i];
        const Row *row = hit->row;
        if (pread(hit->pack, hit->to, row->length, row->offset) != (ssize_t)row->length ||
            xxh3(hit->to, row->length) != row->checksum)
            work->has_failed = 1;
    }
    return NULL;
}

/* Give each hit its pack and its place. Return how much of the memory they take. */
static size_t lay_out(Work *work, const Item *items, PyObject *by_pack, const Py_buffer *memory) {
    size_t used = 0;
    for (size_t i = 0; i < work->count && !work->has_failed; i++) {
        const Row *row = &items[i].row;
        PyObject *pack = PyLong_FromUnsignedLongLong(row->pack);
        PyObject *descriptor = pack ? PyDict_GetItemWithError(by_pack, pack) : NULL;
        work->hits[i] = (Hit){row, descriptor ? PyLong_AsLong(descriptor) : -1,
                              (char *)memory->buf + used};
        Py_XDECREF(pack);
        if (work->hits[i].pack < 0 || row->length > memory->len - used) work->has_failed = 1;
        used += row->length;
    }
    return used;
}

static PyObject *copy_hits(PyObject *module, PyObject *arguments) {
    Py_buffer found, memory;
    PyObject *by_pack;
    if (!PyArg_ParseTuple(arguments, "y*O!w*", &found, &PyDict_Type, &by_pack, &memory)) return NULL;
    Work work = {.count = found.len / sizeof(Item)};
    if ((work.hits = PyMem_Calloc(work.count + 1, sizeof(Hit)))) {
        size_t size = lay_out(&work, found.buf, by_pack, &memory);
        Py_BEGIN_ALLOW_THREADS;
        pthread_t second;
        int is_shared = size >= WORTH_A_THREAD && start_thread(&second, copy, &work);
        copy(&work);
        if (is_shared) pthread_join(second, NULL);
        Py_END_ALLOW_THREADS;
    } else
        PyErr_NoMemory();
    PyMem_Free(work.hits);
    PyBuffer_Release(&found), PyBuffer_Release(&memory);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(!work.has_failed);
}

typedef struct {
    uint8_t key[KEY];
    uint32_t at, folder;
} Named;

/* Return the name in a record, if the key there is that of the mounted file of that name. */
static const char *mounted_name(const char *record, const char *end, uint8_t key[KEY]) {
    const char *blank = end - record > 2 * KEY + 1 ? memchr(record + 2 * KEY + 1, ' ', end - record - 2 * KEY - 1) : NULL;
    if (!blank) return NULL;
    key_of(blank + 1, end - blank - 1, key);
    for (int at = 0; at < 2 * KEY; at++)
        if (record[at] != "0123456789abcdef"[key[at / 2] >> (at % 2 ? 0 : 4) & 15]) return NULL;
    return blank + 1;
}

static long number_of(PyObject *folders, const char *name, const char *end) {
    const char *slash = memrchr(name, '/', end - name);
    PyObject *folder = PyBytes_FromStringAndSize(name, slash ? slash + 1 - name : 0);
    PyObject *next = folder ? PyLong_FromSsize_t(PyDict_GET_SIZE(folders)) : NULL;
    PyObject *found = next ? PyDict_SetDefault(folders, folder, next) : NULL;
    long number = found ? PyLong_AsLong(found) : -1;
    Py_XDECREF(folder), Py_XDECREF(next);
    return number;
}

static PyObject *sort_names(PyObject *module, PyObject *arguments) {
    const char *names;
    Py_ssize_t size, count = 0;
    PyObject *folders;
    if (!PyArg_ParseTuple(arguments, "y#O!", &names, &size, &PyDict_Type, &folders)) return NULL;
    Named *files = PyMem_Malloc((size / (2 * KEY) + 1) * sizeof *files);
    PyObject *others = files ? PyList_New(0) : PyErr_NoMemory();
    for (const char *record = names, *end; others && record <= names + size; record = end + 1) {
        end = record + strnlen(record, names + size - record);
        const char *name = mounted_name(record, end, files[count].key);
        PyObject *other = name ? NULL : Py_BuildValue("ny#", record - names, record, end - record);
        if (name) files[count].at = record - names, files[count++].folder = number_of(folders, name, end);
        if ((other && PyList_Append(others, other)) || PyErr_Occurred()) Py_CLEAR(others);
        Py_XDECREF(other);
    }
    PyObject *found = others ? Py_BuildValue("y#N", files, (Py_ssize_t)(count * sizeof *files), others) : NULL;
    PyMem_Free(files);
    return found;
}

PyMethodDef pack_functions[] = {
    {"sort_names", sort_names, METH_VARARGS, NULL},
    {"survey", survey, METH_VARARGS, NULL},
    {"copy_hits", copy_hits, METH_VARARGS, NULL},
    {NULL},
};
