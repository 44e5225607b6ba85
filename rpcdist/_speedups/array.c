/* Finds the memory of arrays and tensors, and makes new ones. arrays.py does the parts that need numpy or torch. */
#include "speedups.h"

const uint8_t itemsize_of[DTYPE_COUNT] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};

static PyObject *ndarray, *empty, *code_of, *describe_tensor, *new_other, *dtype_name;
static PyObject *dtypes[DTYPE_COUNT];

/* Returns the code, or -1 if it has none, or -2 with an exception. */
static int dtype_code(PyObject *x)
{
    PyObject *dtype = PyObject_GetAttr(x, dtype_name);
    if (!dtype)
        return -2;
    int code = DTYPE_COUNT - 1;
    while (code >= 0 && dtypes[code] != dtype)
        code--;
    if (code < 0) {
        PyObject *found = PyObject_CallFunctionObjArgs(code_of, dtype, NULL);
        code = found ? (int)PyLong_AsLong(found) : -2;
        Py_XDECREF(found);
        if (code == BFLOAT16 && dtypes[code] == Py_None)
            dtypes[code] = Py_NewRef(dtype);
    }
    Py_DECREF(dtype);
    return code;
}

static int take_ndarray(PyObject *x, bool to_write, struct array *array)
{
    int code = dtype_code(x);
    if (code < 0)
        return code == -1 ? 0 : -1;
    /* Without PyBUF_FORMAT numpy is quicker, and exports bfloat16 too. */
    Py_buffer view;
    if (PyObject_GetBuffer(x, &view, PyBUF_STRIDES) < 0)
        return -1;
    bool fits = view.ndim <= MAX_DIMS && !(to_write && view.readonly) && PyBuffer_IsContiguous(&view, 'C');
    if (fits) {
        *array = (struct array){.data = view.buf, .nbytes = view.len, .ndim = view.ndim, .dtype = code};
        for (int axis = 0; axis < view.ndim; axis++)
            array->shape[axis] = view.shape[axis];
        array->owner = Py_NewRef(x); /* numpy refuses to resize an array that has other references */
    }
    PyBuffer_Release(&view);
    return fits;
}

static int take_tensor(PyObject *x, struct array *array)
{
    PyObject *found = PyObject_CallFunctionObjArgs(describe_tensor, x, NULL);
    if (!found)
        return -1;
    PyObject *shape = found == Py_None ? NULL : PyTuple_GetItem(found, 3);
    bool fits = shape && PyTuple_Size(shape) <= MAX_DIMS;
    if (fits) {
        *array = (struct array){
            .owner = Py_NewRef(PyTuple_GetItem(found, 0)),
            .data = PyLong_AsVoidPtr(PyTuple_GetItem(found, 1)),
            .dtype = PyLong_AsLong(PyTuple_GetItem(found, 2)),
            .ndim = (int)PyTuple_Size(shape),
            .is_tensor = true,
        };
        for (int axis = 0; axis < array->ndim; axis++)
            array->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        array->nbytes = array_bytes(array->dtype, array->ndim, array->shape);
    }
    Py_DECREF(found);
    return fits;
}

int take_array(PyObject *x, bool to_write, struct array *array)
{
    array->owner = NULL;
    if ((PyObject *)Py_TYPE(x) == ndarray)
        return take_ndarray(x, to_write, array);
    /* torch.Tensor is a class that Python code defines, unlike the types of numbers, strings and containers. */
    return PyType_HasFeature(Py_TYPE(x), Py_TPFLAGS_HEAPTYPE) ? take_tensor(x, array) : 0;
}

void release_array(struct array *array) { Py_CLEAR(array->owner); }

int64_t array_bytes(int dtype, int ndim, const int64_t *shape)
{
    if (dtype < 0 || dtype >= DTYPE_COUNT || ndim < 0 || ndim > MAX_DIMS)
        return -1;
    int64_t nbytes = itemsize_of[dtype];
    for (int axis = 0; axis < ndim; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(nbytes, shape[axis], &nbytes))
            return -1;
    return nbytes;
}

PyObject *new_array(struct array *array)
{
    array->owner = NULL;
    PyObject *shape = PyTuple_New(array->ndim);
    for (int axis = 0; shape && axis < array->ndim; axis++) {
        PyObject *length = PyLong_FromLongLong(array->shape[axis]);
        if (!length || PyTuple_SetItem(shape, axis, length) < 0)
            Py_CLEAR(shape);
    }
    if (!shape)
        return NULL;
    PyObject *made = array->is_tensor || array->dtype == BFLOAT16
                         ? PyObject_CallFunction(new_other, "Oii", shape, (int)array->dtype, (int)array->is_tensor)
                         : PyObject_CallFunctionObjArgs(empty, shape, dtypes[array->dtype], NULL);
    Py_DECREF(shape);
    if (made && !array_bytes(array->dtype, array->ndim, array->shape)) { /* an empty tensor has no storage */
        array->data = (char *)"";
        array->nbytes = 0;
    } else if (made && take_array(made, true, array) != 1) {
        if (!PyErr_Occurred())
            PyErr_SetString(PyExc_TypeError, "a new tensor has no memory of its own, as under a tracing mode of torch");
        Py_CLEAR(made);
    }
    return made;
}

int add_array(PyObject *Py_UNUSED(module))
{
    const char *helpers = "rpcdist._speedups.arrays";
    PyObject *listed;
    if (!(ndarray = import_from(helpers, "ndarray")) || !(empty = import_from(helpers, "empty"))
        || !(code_of = import_from(helpers, "code_of")) || !(new_other = import_from(helpers, "new_array"))
        || !(describe_tensor = import_from(helpers, "describe_tensor"))
        || !(dtype_name = PyUnicode_InternFromString("dtype")) || !(listed = import_from(helpers, "DTYPES")))
        return -1;
    for (int code = 0; code < DTYPE_COUNT; code++)
        dtypes[code] = Py_NewRef(PyTuple_GetItem(listed, code));
    Py_DECREF(listed);
    return 0;
}
