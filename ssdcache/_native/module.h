/* The loops that run once for each file, where the interpreter would cost more than the work. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

extern PyMethodDef row_functions[], pack_functions[], name_functions[], hook_functions[];
extern PyMethodDef answer_functions[], look_functions[];
int add_reader_types(PyObject *module), add_sample_file(PyObject *module);
