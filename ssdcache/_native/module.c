#include "module.h"

#include <dlfcn.h>

#include "hash.h"

uint64_t (*xxh3)(const void *bytes, size_t size);
Hash128 (*xxh3_128)(const void *bytes, size_t size);

static int find_hash(void) {
    PyObject *package = PyImport_ImportModule("xxhash._xxhash"), *path = NULL;
    PyObject *name = package ? PyModule_GetFilenameObject(package) : NULL;
    if (name && PyUnicode_FSConverter(name, &path)) {
        void *library = dlopen(PyBytes_AS_STRING(path), RTLD_LAZY);
        /* The first chooses the widest instructions that the CPU has; not every build has it. */
        if (library && !(xxh3 = dlsym(library, "XXH3_64bits_dispatch")))
            xxh3 = dlsym(library, "XXH3_64bits");
        if (library && !(xxh3_128 = dlsym(library, "XXH3_128bits"))) xxh3 = NULL;
    }
    Py_XDECREF(package);
    Py_XDECREF(name);
    Py_XDECREF(path);
    if (!xxh3) PyErr_SetString(PyExc_ImportError, "this build of xxhash hides its C functions");
    return xxh3 != NULL;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_size = -1, .m_methods = row_functions};

PyMODINIT_FUNC PyInit__loops(void) {
    PyObject *module = find_hash() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddFunctions(module, pack_functions) ||
                   PyModule_AddFunctions(module, hook_functions) ||
                   PyModule_AddFunctions(module, name_functions) || add_reader_types(module)))
        Py_CLEAR(module);
    return module;
}
