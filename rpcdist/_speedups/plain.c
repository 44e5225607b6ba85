/* Pickles objects that need none of rpcdist's own pickler: they hold no array, function, class or reference. */
#include "speedups.h"

#define MAX_DEPTH 8
#define ITEM_BYTES 8 /* about what a pickle spends on an item */

static PyObject *dumps, *loads, *protocol;

/* Takes an estimate of the pickle's size from `budget`. */
static bool is_plain(PyObject *x, int depth, int64_t *budget)
{
    *budget -= PyUnicode_CheckExact(x) ? PyUnicode_GetLength(x) : PyBytes_CheckExact(x) ? PyBytes_Size(x) : 0;
    *budget -= ITEM_BYTES;
    if (*budget < 0 || depth > MAX_DEPTH)
        return false;
    if (x == Py_None || PyBool_Check(x) || PyLong_CheckExact(x) || PyFloat_CheckExact(x) || PyUnicode_CheckExact(x)
        || PyBytes_CheckExact(x))
        return true;
    if (PyDict_CheckExact(x)) {
        PyObject *key, *value;
        for (Py_ssize_t position = 0; PyDict_Next(x, &position, &key, &value);)
            if (!is_plain(key, depth + 1, budget) || !is_plain(value, depth + 1, budget))
                return false;
        return true;
    }
    bool is_tuple = PyTuple_CheckExact(x);
    if (!is_tuple && !PyList_CheckExact(x))
        return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(x); i++)
        if (!is_plain(is_tuple ? PyTuple_GetItem(x, i) : PyList_GetItem(x, i), depth + 1, budget))
            return false;
    return true;
}

/* A collection would run finalizers, which are the user's code. */
static PyObject *call_without_gc(PyObject *function, PyObject *first, PyObject *second)
{
    bool was_enabled = PyGC_Disable();
    PyObject *result = PyObject_CallFunctionObjArgs(function, first, second, NULL);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

PyObject *dump_plain(PyObject *x, int64_t max_bytes)
{
    int64_t budget = max_bytes;
    if (!is_plain(x, 0, &budget))
        return NULL;
    PyObject *pickled = call_without_gc(dumps, x, protocol);
    if (pickled && PyBytes_Size(pickled) > max_bytes)
        Py_CLEAR(pickled);
    return pickled;
}

PyObject *load_plain(const char *data, int64_t nbytes)
{
    PyObject *pickled = PyBytes_FromStringAndSize(data, nbytes);
    if (!pickled)
        return NULL;
    PyObject *loaded = call_without_gc(loads, pickled, NULL);
    Py_DECREF(pickled);
    return loaded;
}

int add_plain(PyObject *Py_UNUSED(module))
{
    dumps = import_from("pickle", "dumps");
    loads = dumps ? import_from("pickle", "loads") : NULL;
    protocol = loads ? PyLong_FromLong(5) : NULL;
    return protocol ? 0 : -1;
}
