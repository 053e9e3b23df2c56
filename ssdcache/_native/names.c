/* Setting the source_info of a DALI batch. `dali/_tensors.py` has the same loop, and the reasons. */
#include "module.h"

typedef struct {
    const char *text;
    size_t length, unused[2];
} String;

static PyObject *name_samples(PyObject *module, PyObject *arguments) {
    unsigned long long setter, batch;
    Py_buffer names;
    if (!PyArg_ParseTuple(arguments, "KKy*", &setter, &batch, &names)) return NULL;
    const char *name = names.buf, *stop = name + names.len, *end;
    for (int number = 0; name < stop && (end = memchr(name, 0, stop - name)); name = end + 1)
        ((void (*)(void *, int, const String *))setter)((void *)batch, number++,
                                                        &(String){name, end - name});
    PyBuffer_Release(&names);
    Py_RETURN_NONE;
}

PyMethodDef name_functions[] = {{"name_samples", name_samples, METH_VARARGS, NULL}, {NULL}};
