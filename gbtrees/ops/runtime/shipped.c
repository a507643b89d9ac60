/* The extension module that holds the shipped kernels, and calls them with Python's arguments.
 *
 * kernels.py describes the arguments that each kernel takes, and jit/build.py makes the kernels
 * and their list, kernels.h. */

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdint.h>
#include <string.h>

#include "x86_level.h"

#define MAX_WORDS 1024
#define MAX_ARRAY_WORDS 16
#define MAX_RESULTS 8
#define RETURNED_NONE (-2) /* Numba's status for that; 0 is any other success */

typedef union {
    int64_t integer;
    double number;
    float single;
    void *address;
} Word;

typedef int Entry(Word *arguments, Word *results);

#define KERNEL(symbol) extern Entry symbol;
#include "kernels.h"
#undef KERNEL

static const struct {
    const char *symbol;
    Entry *entry;
} KERNELS[] = {
#define KERNEL(symbol) {#symbol, symbol},
#include "kernels.h"
};

/* Each of these writes `value` from `word` on, and returns the next word, or NULL if the value is
 * not of the declared type. */

static Word *put_array(PyObject *declared, PyObject *value, Word *word) {
    PyArrayObject *array = (PyArrayObject *)value;
    PyArray_Descr *dtype = (PyArray_Descr *)PyTuple_GetItem(declared, 0);
    int n_axes = (int)PyLong_AsLong(PyTuple_GetItem(declared, 1));
    if (!PyArray_Check(value) || PyArray_NDIM(array) != n_axes ||
        !PyArray_CHKFLAGS(array, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED) ||
        !PyArray_EquivTypes(PyArray_DESCR(array), dtype))
        return NULL;
    /* The fields of an array in Numba. The first two say who owns it, which no kernel asks. */
    (word++)->address = NULL;
    (word++)->address = NULL;
    (word++)->integer = PyArray_SIZE(array);
    (word++)->integer = PyArray_ITEMSIZE(array);
    (word++)->address = PyArray_DATA(array);
    for (int axis = 0; axis < n_axes; axis++) {
        word[axis].integer = PyArray_DIM(array, axis);
        word[n_axes + axis].integer = PyArray_STRIDE(array, axis);
    }
    return word + 2 * n_axes;
}

static Word *put_scalar(PyObject *declared, PyObject *value, Word *word) {
    int is_integer = PyLong_Check(value) || PyArray_IsScalar(value, Integer);
    if (declared == (PyObject *)&PyBool_Type) {
        if (!PyBool_Check(value) && !PyArray_IsScalar(value, Bool)) return NULL;
        word->integer = PyObject_IsTrue(value);
    } else if (declared == (PyObject *)&PyLong_Type) {
        if (!is_integer) return NULL;
        word->integer = PyLong_AsLongLong(value);
    } else if (declared == (PyObject *)&PyFloat_Type) {
        if (!PyFloat_Check(value) && !is_integer) return NULL;
        word->number = PyFloat_AsDouble(value);
    } else {
        if (!PyArray_IsScalar(value, Float)) return NULL;
        word->single = (float)PyFloat_AsDouble(value);
    }
    return PyErr_Occurred() ? NULL : word + 1;
}

static Word *put(PyObject *declared, PyObject *value, Word *word, const Word *last) {
    if (word > last) return NULL;
    if (PyTuple_Check(declared)) return put_array(declared, value, word);
    if (!PyList_Check(declared)) return put_scalar(declared, value, word);
    Py_ssize_t n_fields = PyList_Size(declared);
    if (!PyTuple_Check(value) || PyTuple_Size(value) != n_fields) return NULL;
    for (Py_ssize_t i = 0; word && i < n_fields; i++)
        word = put(PyList_GetItem(declared, i), PyTuple_GetItem(value, i), word, last);
    return word;
}

static PyObject *get_result(char code, Word word) {
    return code == 'i' ? PyLong_FromLongLong(word.integer) : PyFloat_FromDouble(word.number);
}

static PyObject *get_results(const char *codes, const Word *words) {
    Py_ssize_t n_results = (Py_ssize_t)strlen(codes);
    if (n_results == 0) return Py_BuildValue("");
    if (n_results == 1) return get_result(codes[0], words[0]);
    PyObject *results = PyTuple_New(n_results);
    for (Py_ssize_t i = 0; results && i < n_results; i++) {
        PyObject *result = get_result(codes[i], words[i]);
        if (!result || PyTuple_SetItem(results, i, result)) Py_CLEAR(results);
    }
    return results;
}

/* call(Kernel.shipped, arguments): the result, or NotImplemented if no signature fits. */
static PyObject *call(PyObject *module, PyObject *args) {
    PyObject *shipped, *arguments, *capsule, *declared;
    Word words[MAX_WORDS], results[MAX_RESULTS];
    const char *codes;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &shipped, &arguments)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(shipped); i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(shipped, i), "OOs", &capsule, &declared, &codes))
            return NULL;
        Word *end = put(declared, arguments, words, words + MAX_WORDS - MAX_ARRAY_WORDS);
        Entry *entry = (Entry *)PyCapsule_GetPointer(capsule, NULL);
        if (PyErr_Occurred()) return NULL;
        if (!end) continue;
        PyThreadState *thread = PyEval_SaveThread();
        int status = entry(words, results);
        PyEval_RestoreThread(thread);
        if (status == 0 || status == RETURNED_NONE) return get_results(codes, results);
        PyErr_SetString(PyExc_RuntimeError, "A kernel raised an error.");
        return NULL;
    }
    Py_INCREF(Py_NotImplemented);
    return Py_NotImplemented;
}

/* find(symbol): the kernel whose name is that or begins with it, or None. */
static PyObject *find(PyObject *module, PyObject *args) {
    const char *symbol;
    if (!PyArg_ParseTuple(args, "s", &symbol)) return NULL;
    for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS; i++)
        if (!strncmp(KERNELS[i].symbol, symbol, strlen(symbol)))
            return PyCapsule_New((void *)KERNELS[i].entry, NULL, NULL);
    return Py_BuildValue("");
}

#ifdef IS_X86_64
static int processor_level; /* found once, since a virtual machine answers slowly */
#endif

/* instruction_sets(): those that this processor runs, from the best. */
static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
#ifdef IS_X86_64
    switch (processor_level) {
    case 4: return Py_BuildValue("(sss)", "x86-64-v4", "x86-64-v3", "x86-64-v2");
    case 3: return Py_BuildValue("(ss)", "x86-64-v3", "x86-64-v2");
    case 2: return Py_BuildValue("(s)", "x86-64-v2");
    default: return PyTuple_New(0);
    }
#else
    return Py_BuildValue("(s)", "generic");
#endif
}

static PyMethodDef METHODS[] = {
    {"call", call, METH_VARARGS, NULL},
    {"find", find, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_shipped", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit__shipped(void) {
    import_array();
#ifdef IS_X86_64
    processor_level = x86_level();
#endif
    PyObject *module = PyModule_Create(&MODULE);
#ifdef Py_GIL_DISABLED
    /* Nothing changes the module once it is made, nor the lists that `call` borrows from. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
