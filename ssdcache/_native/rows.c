/* Batches of index rows. `_store/index.py` has each loop in Python, and `entry.py` the bytes. */
#include "module.h"

#include <fcntl.h>
#include <unistd.h>

#include "row.h"

enum { ENTRY_FIELDS = 11 };
static const int64_t BUCKET_LOCKS = INT64_C(1) << 32;

static uint32_t crc_steps[4][256];

__attribute__((constructor)) static void make_crc_steps(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 1; bit <= 32; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
            if (bit % 8 == 0) crc_steps[bit / 8 - 1][byte] = crc;
        }
    }
}

uint32_t crc32_of(const void *bytes, size_t size) {
    const uint8_t *at = bytes;
    uint32_t crc = UINT32_MAX, word;
    for (; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        word ^= crc;
        crc = crc_steps[3][word & 255] ^ crc_steps[2][word >> 8 & 255] ^
              crc_steps[1][word >> 16 & 255] ^ crc_steps[0][word >> 24];
    }
    for (; size; size--) crc = crc >> 8 ^ crc_steps[0][(crc ^ *at++) & 255];
    return ~crc;
}

static uint32_t crc_of(const Row *row) { return crc32_of(row, offsetof(Row, crc)); }

static int64_t bucket_of(const Table *table, const uint8_t *key) {
    uint64_t hash = (uint64_t)key[0] << 24 | key[1] << 16 | key[2] << 8 | key[3];
    return hash * table->buckets >> 32;
}

typedef struct {
    int64_t start; /* in the table, or -1 if it holds nothing */
    union {
        Row rows[BUCKET / sizeof(Row)];
        uint8_t bytes[BUCKET];
    };
} Page;

/* Read the item's bucket into `page`, unless that has it. */
static void find_through(Page *page, const Table *table, Item *item) {
    int64_t start = bucket_of(table, item->row.key) * BUCKET;
    item->slot = -1, item->is_sound = 0;
    if (page->start != start)
        page->start = table->buckets && pread(table->descriptor, page->bytes, BUCKET, start) == BUCKET ? start : -1;
    for (size_t number = 0; page->start >= 0 && number < BUCKET / sizeof(Row); number++) {
        const Row *row = &page->rows[number];
        int64_t slot = table->base + start + number * sizeof(Row);
        if (!memcmp(row->key, item->row.key, KEY)) {
            item->slot = slot;
            if ((item->is_sound = row->crc == crc_of(row))) item->row = *row;
            return;
        }
        if (item->slot < 0 && !row->used && !page->bytes[BUCKET - 1]) item->slot = slot;
    }
}

void find_item(const Table *table, Item *item) {
    Page page;
    page.start = -1;
    find_through(&page, table, item);
}

static int has(const Table *table, int64_t slot) {
    return slot >= table->base && slot - table->base < table->buckets * BUCKET;
}

static int put(const Table *table, Item *item) {
    item->row.used = 1;
    item->row.crc = crc_of(&item->row);
    return has(table, item->slot) && pwrite(table->descriptor, &item->row, sizeof(Row),
                                            item->slot - table->base) == sizeof(Row);
}

static int set_lock(int descriptor, int64_t byte, short kind) {
    struct flock lock = {.l_type = kind, .l_start = byte, .l_len = 1};
    return !fcntl(descriptor, F_SETLK, &lock);
}

/* Return an empty item for each key, with its slot if `slots` is given. */
static Item *items_of(PyObject *keys, PyObject *slots) {
    Py_ssize_t count = PyList_GET_SIZE(keys);
    Item *items = PyMem_Calloc(count + 1, sizeof *items);
    if (!items) return (Item *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *key = PyList_GET_ITEM(keys, i), *slot;
        if (PyBytes_Check(key) && PyBytes_GET_SIZE(key) == KEY)
            memcpy(items[i].row.key, PyBytes_AS_STRING(key), KEY);
        else
            PyErr_SetString(PyExc_ValueError, "a key is 16 bytes");
        if (slots && (slot = PyList_GetItem(slots, i))) items[i].slot = PyLong_AsLongLong(slot);
    }
    if (!PyErr_Occurred()) return items;
    PyMem_Free(items);
    return NULL;
}

static PyObject *entry_of(const Row *row, PyTypeObject *type) {
    uint64_t fields[ENTRY_FIELDS] = {
        row->pack,     row->length,  row->checksum, row->version, row->checked, row->offset,
        row->claimant, row->claimed, row->kind,     row->crc,     row->unread};
    PyObject *entry = type->tp_alloc(type, ENTRY_FIELDS);
    for (int i = 0; entry && i < ENTRY_FIELDS; i++) {
        PyObject *field = PyLong_FromUnsignedLongLong(fields[i]);
        if (field)
            PyTuple_SET_ITEM(entry, i, field);
        else
            Py_CLEAR(entry);
    }
    return entry;
}

static int fill_row(Row *row, PyObject *entry) {
    uint64_t fields[ENTRY_FIELDS];
    if (!entry || PyTuple_Size(entry) != ENTRY_FIELDS) {
        PyErr_SetString(PyExc_TypeError, "each key needs an entry");
        return 0;
    }
    for (int i = 0; i < ENTRY_FIELDS; i++)
        fields[i] = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(entry, i));
    row->pack = fields[0], row->length = fields[1], row->checksum = fields[2];
    row->version = fields[3], row->checked = fields[4], row->offset = fields[5];
    row->claimant = fields[6], row->claimed = fields[7], row->kind = fields[8];
    row->unread = fields[10];
    return !PyErr_Occurred();
}

/* Return the items' slots, and free the items. */
static PyObject *slots_of(Item *items, Py_ssize_t count) {
    PyObject *slots = PyErr_Occurred() ? NULL : PyList_New(count);
    for (Py_ssize_t i = 0; slots && i < count; i++) {
        PyObject *slot = PyLong_FromLongLong(items[i].slot);
        if (slot)
            PyList_SET_ITEM(slots, i, slot);
        else
            Py_CLEAR(slots);
    }
    PyMem_Free(items);
    return slots;
}

#define TABLE &table.descriptor, &table.buckets, &table.base

/* Return an item for each key, with what the table has of it. */
static Item *look_up(const Table *table, PyObject *keys) {
    Py_ssize_t count = PyList_GET_SIZE(keys);
    Item *items = items_of(keys, NULL);
    Page page = {.start = -1};
    Py_BEGIN_ALLOW_THREADS;
    for (Py_ssize_t i = 0; items && i < count; i++) find_through(&page, table, &items[i]);
    Py_END_ALLOW_THREADS;
    return items;
}

static PyObject *find_rows(PyObject *module, PyObject *arguments) {
    Table table;
    PyObject *keys, *nothing;
    if (!PyArg_ParseTuple(arguments, "(iLL)O!O!", TABLE, &PyList_Type, &keys, &PyTuple_Type,
                          &nothing))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(keys);
    Item *items = look_up(&table, keys);
    if (!items) return NULL;
    PyObject *entries = PyList_New(count);
    for (Py_ssize_t i = 0; entries && i < count; i++) {
        PyObject *entry =
            items[i].is_sound ? entry_of(&items[i].row, Py_TYPE(nothing)) : Py_NewRef(nothing);
        if (entry)
            PyList_SET_ITEM(entries, i, entry);
        else
            Py_CLEAR(entries);
    }
    return Py_BuildValue("NN", entries, slots_of(items, count));
}

static PyObject *claim_rows(PyObject *module, PyObject *arguments) {
    Table table;
    PyObject *keys, *crcs;
    Item *items;
    int locks;
    unsigned claimant, claimed;
    if (!PyArg_ParseTuple(arguments, "(iLL)O!O!iII", TABLE, &PyList_Type, &keys, &PyList_Type, &crcs,
                          &locks, &claimant, &claimed) ||
        !(items = items_of(keys, crcs)))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(keys);
    Py_BEGIN_ALLOW_THREADS;
    for (Item *item = items; item < items + count; item++) {
        int64_t lock = BUCKET_LOCKS + bucket_of(&table, item->row.key), crc = item->slot;
        item->slot = -1;
        if (!set_lock(locks, lock, F_WRLCK)) continue;
        find_item(&table, item);
        Row *row = &item->row;
        int is_as_seen = row->crc == crc;
        if (row->kind == ABSENT) memset(&row->pack, 0, sizeof *row - KEY);
        row->claimant = claimant, row->claimed = claimed, row->unread = 0;
        if (!is_as_seen || !put(&table, item)) item->slot = -1;
        set_lock(locks, lock, F_UNLCK);
    }
    Py_END_ALLOW_THREADS;
    return slots_of(items, count);
}

static PyObject *put_rows(PyObject *module, PyObject *arguments) {
    Table table;
    PyObject *keys, *entries, *slots;
    Item *items;
    if (!PyArg_ParseTuple(arguments, "(iLL)O!O!O!", TABLE, &PyList_Type, &keys, &PyList_Type,
                          &entries, &PyList_Type, &slots) ||
        !(items = items_of(keys, slots)))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(keys), filled = 0;
    while (filled < count && fill_row(&items[filled].row, PyList_GetItem(entries, filled))) filled++;
    Py_BEGIN_ALLOW_THREADS;
    for (Py_ssize_t i = 0; i < filled; i++)
        if (!put(&table, &items[i])) items[i].slot = -1;
    Py_END_ALLOW_THREADS;
    return slots_of(items, count);
}

static PyObject *find_items(PyObject *module, PyObject *arguments) {
    Table table;
    PyObject *keys;
    if (!PyArg_ParseTuple(arguments, "(iLL)O!", TABLE, &PyList_Type, &keys)) return NULL;
    Py_ssize_t size = PyList_GET_SIZE(keys) * sizeof(Item);
    Item *items = look_up(&table, keys);
    PyObject *found = items ? PyByteArray_FromStringAndSize((char *)items, size) : NULL;
    PyMem_Free(items);
    return found;
}

static PyObject *mark_rows(PyObject *module, PyObject *arguments) {
    Table table;
    PyObject *keys, *slots;
    Item *items;
    if (!PyArg_ParseTuple(arguments, "(iLL)O!O!", TABLE, &PyList_Type, &keys, &PyList_Type,
                          &slots) ||
        !(items = items_of(keys, slots)))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(keys);
    Py_BEGIN_ALLOW_THREADS;
    for (Item *item = items; item < items + count; item++) {
        if (!has(&table, item->slot)) find_item(&table, item);
        off_t at = item->slot - table.base + offsetof(Row, unread);
        if (has(&table, item->slot) && pwrite(table.descriptor, "", 1, at) < 0) break;
    }
    Py_END_ALLOW_THREADS;
    PyMem_Free(items);
    Py_RETURN_NONE;
}

PyMethodDef row_functions[] = {
    {"find_items", find_items, METH_VARARGS, NULL},
    {"mark_rows", mark_rows, METH_VARARGS, NULL},
    {"find_rows", find_rows, METH_VARARGS, NULL},
    {"claim_rows", claim_rows, METH_VARARGS, NULL},
    {"put_rows", put_rows, METH_VARARGS, NULL},
    {NULL},
};
