/* Makes the objects that a collective returns, once the headers say what will arrive. */
#include "engine.h"

static struct array format_of(const struct header *header)
{
    struct array array = {.dtype = header->dtype, .ndim = header->ndim, .is_tensor = header->content == TENSOR};
    memcpy(array.shape, header->shape, header->ndim * sizeof *header->shape);
    return array;
}

PyObject *new_result_array(struct call *call, int index, struct array *array)
{
    if (array->is_tensor) {
        call->tensors |= UINT64_C(1) << index;
        if (array->dtype == BFLOAT16) { /* torch takes no array of that dtype */
            call->bfloat16_tensors |= UINT64_C(1) << index;
            array->dtype = INT16;
        }
        array->is_tensor = false;
    }
    return new_array(array);
}

bool result_needs_python(const struct call *call)
{
    const struct link *link = &call->engine->link;
    for (int from = 0; from < link->size && !call->result; from++)
        if (sends_to(call, from, link->me) && link->headers[from].dtype == BFLOAT16)
            return true;
    return false;
}

/* Returns the array, or the bytes of the pickle, that `from` sends. */
static PyObject *allocate_object(struct call *call, int from)
{
    const struct header *header = &call->engine->link.headers[from];
    struct part *part = &call->incoming[from];
    if (header->content == BYTES || header->content == PICKLE) {
        PyObject *made = PyBytes_FromStringAndSize(NULL, part->nbytes);
        part->data = made ? PyBytes_AsString(made) : NULL;
        call->pickles |= (uint64_t)(header->content == PICKLE) << from;
        return made;
    }
    struct array array = format_of(header);
    PyObject *made = new_result_array(call, from, &array);
    part->data = array.data;
    release_array(&array); /* nobody else has the result, so nobody can take its memory away */
    return made;
}

static int allocate_objects(struct call *call)
{
    int root = call->header.root, size = call->engine->link.size;
    if (call->traits->reach == FROM_ROOT) {
        if (call->header.has_out)
            call->incoming[root].data = call->out.data;
        else if (call->result) /* the root of a broadcast returns its own object */
            call->incoming[root].nbytes = 0;
        else
            call->result = allocate_object(call, root);
        return call->result ? 0 : -1;
    }
    PyObject *items = PyList_New(0);
    for (int from = 0; items && from < size; from++) {
        PyObject *item = allocate_object(call, from);
        if (!item || PyList_Append(items, item) < 0)
            Py_CLEAR(items);
        Py_XDECREF(item);
    }
    return (call->result = items) ? 0 : -1;
}

static int64_t rows_from(const struct call *call, int from)
{
    const struct link *link = &call->engine->link;
    if (!sends_to(call, from, link->me))
        return 0;
    return call->traits->is_split ? link->headers[from].counts[link->me] : link->headers[from].shape[0];
}

static int allocate_rows(struct call *call)
{
    const struct link *link = &call->engine->link;
    bool is_from_root = call->traits->reach == FROM_ROOT;
    if (!call->result) {
        call->out = format_of(&link->headers[is_from_root ? call->header.root : link->me]);
        call->out.shape[0] = 0;
        for (int from = 0; from < link->size; from++)
            call->out.shape[0] += rows_from(call, from);
        if (!(call->result = new_result_array(call, call->header.root, &call->out)))
            return -1;
    }
    char *next = call->out.data;
    for (int from = 0; from < link->size; next += call->incoming[from++].nbytes)
        call->incoming[from].data = next;
    if (is_from_root)
        return 0;
    PyObject *counts = PyList_New(link->size);
    for (int from = 0; counts && from < link->size; from++) {
        PyObject *count = PyLong_FromLongLong(rows_from(call, from));
        if (!count || PyList_SetItem(counts, from, count) < 0)
            Py_CLEAR(counts);
    }
    return (call->counts = counts) ? 0 : -1;
}

int allocate_result(struct call *call)
{
    if (!is_receiver(call, call->engine->link.me) || call->traits->family == FOLDS)
        return 0;
    return call->traits->family == OBJECTS ? allocate_objects(call) : allocate_rows(call);
}

static PyObject *tensor_of(PyObject *array, bool is_bfloat16)
{
    static PyObject *from_numpy, *bfloat16;
    if ((!from_numpy && !(from_numpy = import_from("torch", "from_numpy")))
        || (!bfloat16 && !(bfloat16 = import_from("torch", "bfloat16"))))
        return NULL;
    PyObject *tensor = PyObject_CallFunctionObjArgs(from_numpy, array, NULL);
    if (!tensor || !is_bfloat16)
        return tensor;
    PyObject *view = PyObject_CallMethod(tensor, "view", "O", bfloat16);
    Py_DECREF(tensor);
    return view;
}

/* Returns a new reference to what the user gets for `item`. */
static PyObject *convert(const struct call *call, int index, PyObject *item)
{
    if (call->pickles >> index & 1)
        return load_plain(call->incoming[index].data, call->incoming[index].nbytes);
    return call->tensors >> index & 1 ? tensor_of(item, call->bfloat16_tensors >> index & 1) : Py_NewRef(item);
}

PyObject *finish_result(struct call *call)
{
    const struct link *link = &call->engine->link;
    if (!is_receiver(call, link->me))
        Py_RETURN_NONE;
    if (call->header.content == FLOAT)
        return PyFloat_FromDouble(call->folded.real);
    if (call->header.content == INT)
        return PyLong_FromLongLong(call->folded.whole);
    if (call->traits->family == OBJECTS && call->traits->reach != FROM_ROOT) {
        for (int from = 0; from < link->size; from++) {
            PyObject *item = convert(call, from, PyList_GetItem(call->result, from));
            if (!item || PyList_SetItem(call->result, from, item))
                return NULL;
        }
        return Py_NewRef(call->result);
    }
    PyObject *result = convert(call, call->header.root, call->result);
    if (!result || !call->counts)
        return result;
    PyObject *pair = PyTuple_Pack(2, result, call->counts);
    Py_DECREF(result);
    return pair;
}
