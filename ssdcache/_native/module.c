#include "module.h"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_size = -1, .m_methods = row_functions};

PyMODINIT_FUNC PyInit__loops(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, pack_functions) ||
                   PyModule_AddFunctions(module, hook_functions) ||
                   PyModule_AddFunctions(module, answer_functions) ||
                   PyModule_AddFunctions(module, look_functions) ||
                   PyModule_AddFunctions(module, name_functions) || add_reader_types(module) ||
                   add_sample_file(module)))
        Py_CLEAR(module);
    return module;
}
