/* Writes the pickle of a small object straight out, with no memo. _wire/serialize/simple.py says what it is for. */
#include "speedups.h"

#define MOST_SEEN 64
#define MAX_DEPTH 8
#define OUT_OF_BAND_BYTES 1024 /* as in _wire/serialize/pickler.py */

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "these dtypes are little-endian");
static const char *const numpy_names[DTYPE_COUNT] = {
    "|b1", "|i1", "<i2", "<i4", "<i8", "|u1", "<u2", "<u4", "<u8", "<f2", NULL, "<f4", "<f8", "<c8", "<c16",
};

static PyObject *registered_reducers, *torch_names, *function_type, *main_name;
static PyObject *module_attribute, *name_attribute, *qualname_attribute;
static PyTypeObject *memory_type;

/* Exports an array's memory as flat bytes, and keeps it alive. */
typedef struct {
    PyObject_HEAD
    struct array array;
} Memory;

static int memory_export(Memory *memory, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)memory, memory->array.data, memory->array.nbytes, 1, flags);
}

static void memory_dealloc(Memory *memory)
{
    release_array(&memory->array);
    PyObject_Free(memory);
    Py_DECREF(memory_type);
}

/* Each function returns false to give up, with or without an exception. */
struct writer {
    PyObject *is_local, *parts;
    bool shares_script;
    PyObject *seen[MOST_SEEN]; /* owned. Only a memo could keep the identity of one that comes twice. */
    int seen_count;
    Py_ssize_t length;
    char stream[MOST_SIMPLE_BYTES];
};

static bool put(struct writer *writer, const char *data, Py_ssize_t nbytes)
{
    if (nbytes > MOST_SIMPLE_BYTES - writer->length)
        return false;
    memcpy(writer->stream + writer->length, data, nbytes);
    writer->length += nbytes;
    return true;
}

/* An opcode, then a little-endian number. */
static bool put_opcode(struct writer *writer, char opcode, uint64_t number, int nbytes)
{
    char data[9] = {opcode};
    for (int i = 0; i < nbytes; i++)
        data[1 + i] = (char)(number >> 8 * i);
    return put(writer, data, 1 + nbytes);
}

static bool put_number(struct writer *writer, int64_t number)
{
    if (number >= 0 && number < 256)
        return put_opcode(writer, 'K', number, 1); /* BININT1 */
    if (number >= INT32_MIN && number <= INT32_MAX)
        return put_opcode(writer, 'J', number, 4); /* BININT */
    return put(writer, "\x8a", 1) && put_opcode(writer, 8, number, 8); /* LONG1, of 8 bytes */
}

static bool put_int(struct writer *writer, PyObject *x)
{
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(x, &overflow);
    return !overflow && put_number(writer, number);
}

static bool put_float(struct writer *writer, PyObject *x)
{
    double number = PyFloat_AsDouble(x);
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return put_opcode(writer, 'G', __builtin_bswap64(bits), 8); /* BINFLOAT, which is big-endian */
}

static bool put_text(struct writer *writer, PyObject *x)
{
    Py_ssize_t nbytes;
    const char *text = PyUnicode_GetLength(x) < MOST_SIMPLE_BYTES ? PyUnicode_AsUTF8AndSize(x, &nbytes) : NULL;
    if (!text) {
        PyErr_Clear(); /* it has a lone surrogate */
        return false;
    }
    return put_opcode(writer, 'X', nbytes, 4) && put(writer, text, nbytes); /* BINUNICODE */
}

static bool is_new(struct writer *writer, PyObject *x)
{
    for (int i = 0; i < writer->seen_count; i++)
        if (writer->seen[i] == x)
            return false;
    if (writer->seen_count == MOST_SEEN)
        return false;
    writer->seen[writer->seen_count++] = Py_NewRef(x);
    return true;
}

static bool put_object(struct writer *writer, PyObject *x, int depth);

/* Python code runs for a function or a tensor, during which another thread may change a container. So items are held,
   and sizes read again. */
static bool put_held(struct writer *writer, PyObject *x, int depth)
{
    Py_INCREF(x);
    bool is_done = put_object(writer, x, depth);
    Py_DECREF(x);
    return is_done;
}

static bool put_sequence(struct writer *writer, PyObject *x, int depth)
{
    bool is_tuple = PyTuple_CheckExact(x);
    bool is_singleton = is_tuple && !Py_SIZE(x);
    if (Py_SIZE(x) > MOST_SIMPLE_BYTES / 8 || !(is_singleton || is_new(writer, x)) || !put(writer, "(", 1)) /* MARK */
        return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(x); i++)
        if (!put_held(writer, is_tuple ? PyTuple_GetItem(x, i) : PyList_GetItem(x, i), depth))
            return false;
    return put(writer, is_tuple ? "t" : "l", 1); /* TUPLE, LIST */
}

static bool put_dict(struct writer *writer, PyObject *x, int depth)
{
    Py_ssize_t size = PyDict_Size(x), position = 0;
    bool is_done = size <= MOST_SIMPLE_BYTES / 16 && is_new(writer, x) && put(writer, "(", 1);
    for (PyObject *key, *value; is_done && PyDict_Next(x, &position, &key, &value);) {
        Py_INCREF(value);
        is_done = put_held(writer, key, depth) && put_object(writer, value, depth);
        Py_DECREF(value);
    }
    return is_done && size == PyDict_Size(x) && put(writer, "d", 1); /* DICT */
}

static bool put_name(struct writer *writer, const char *name)
{
    return name && put_opcode(writer, 'X', strlen(name), 4) && put(writer, name, strlen(name));
}

static bool put_global(struct writer *writer, const char *module, const char *name)
{
    return put_name(writer, module) && put_name(writer, name) && put(writer, "\x93", 1); /* STACK_GLOBAL */
}

static bool put_shape(struct writer *writer, const struct array *array)
{
    bool is_done = put(writer, "(", 1);
    for (int axis = 0; is_done && axis < array->ndim; axis++)
        is_done = put_number(writer, array->shape[axis]);
    return is_done && put(writer, "t", 1);
}

static bool put_elements(struct writer *writer, const struct array *array)
{
    if (array->nbytes < OUT_OF_BAND_BYTES) /* BINBYTES, which a tensor copies, or BYTEARRAY8, which an array keeps */
        return put_opcode(writer, array->is_tensor ? 'B' : '\x96', array->nbytes, array->is_tensor ? 4 : 8)
               && put(writer, array->data, array->nbytes);
    Memory *memory = (Memory *)PyType_GenericAlloc(memory_type, 0);
    if (!memory)
        return false;
    memory->array = *array;
    Py_INCREF(array->owner);
    PyObject *view = PyMemoryView_FromObject((PyObject *)memory);
    bool is_done = view && PyList_Append(writer->parts, view) == 0;
    Py_XDECREF(view);
    Py_DECREF(memory);
    return is_done && put(writer, "\x97", 1); /* NEXT_BUFFER */
}

/* Writes a call of its constructor: MARK, the arguments, TUPLE and REDUCE. */
static bool put_array(struct writer *writer, const struct array *array)
{
    if (array->is_tensor)
        return put_global(writer, "rpcdist._wire.serialize.tensors", "_make_dense") && put(writer, "(", 1)
               && put_elements(writer, array) && put_text(writer, PyTuple_GetItem(torch_names, array->dtype))
               && put_shape(writer, array) && put(writer, "NtR", 3);
    return put_global(writer, "numpy", "ndarray") && put(writer, "(", 1) && put_shape(writer, array)
           && put_name(writer, numpy_names[array->dtype]) && put_elements(writer, array) && put(writer, "tR", 2);
}

static bool put_member(struct writer *writer, PyObject *module, PyObject *home, PyObject *name)
{
    if (module == PyDict_GetItem(PyImport_GetModuleDict(), main_name))
        return writer->shares_script && put_global(writer, "rpcdist._wire.serialize.functions", "_load_from_main")
               && put(writer, "(", 1) && put_text(writer, name) && put(writer, "tR", 2);
    PyObject *is_local = PyObject_CallFunctionObjArgs(writer->is_local, module, NULL);
    bool is_importable = is_local == Py_False;
    Py_XDECREF(is_local);
    return is_importable && put_text(writer, home) && put_text(writer, name) && put(writer, "\x93", 1);
}

/* Writes a function or class by its name, if it was defined at the top of its module, which still has it. One that a
   function made has a dot in its qualified name, and may differ from what the callee's module has. */
static bool put_definition(struct writer *writer, PyObject *x)
{
    PyObject *home = PyObject_GetAttr(x, module_attribute);
    PyObject *name = home ? PyObject_GetAttr(x, PyCFunction_Check(x) ? name_attribute : qualname_attribute) : NULL;
    bool has_names = name && PyUnicode_CheckExact(name) && PyUnicode_CheckExact(home)
                     && PyUnicode_FindChar(name, '.', 0, PY_SSIZE_T_MAX, 1) == -1;
    PyObject *module = has_names ? Py_XNewRef(PyDict_GetItemWithError(PyImport_GetModuleDict(), home)) : NULL;
    PyObject *found = module ? PyObject_GetAttr(module, name) : NULL;
    if (!found && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_AttributeError))
        PyErr_Clear();
    bool is_done = found == x && put_member(writer, module, home, name);
    Py_XDECREF(found);
    Py_XDECREF(module);
    Py_XDECREF(name);
    Py_XDECREF(home);
    return is_done;
}

static bool put_other(struct writer *writer, PyObject *x)
{
    struct array array;
    if (!is_new(writer, x) || PyDict_Contains(registered_reducers, (PyObject *)Py_TYPE(x)))
        return false;
    if ((PyObject *)Py_TYPE(x) == function_type || Py_IS_TYPE(x, &PyCFunction_Type) || PyType_CheckExact(x))
        return put_definition(writer, x);
    bool is_done = take_array(x, false, &array) > 0 && put_array(writer, &array);
    release_array(&array);
    return is_done;
}

static bool put_object(struct writer *writer, PyObject *x, int depth)
{
    if (x == Py_None || PyBool_Check(x))
        return put(writer, x == Py_None ? "N" : x == Py_True ? "\x88" : "\x89", 1); /* NONE, NEWTRUE, NEWFALSE */
    if (PyLong_CheckExact(x))
        return put_int(writer, x);
    if (PyFloat_CheckExact(x))
        return put_float(writer, x);
    if (PyUnicode_CheckExact(x))
        return put_text(writer, x);
    if (PyBytes_CheckExact(x)) /* BINBYTES */
        return put_opcode(writer, 'B', Py_SIZE(x), 4) && put(writer, PyBytes_AsString(x), Py_SIZE(x));
    if (PyTuple_CheckExact(x) || PyList_CheckExact(x))
        return depth < MAX_DEPTH && put_sequence(writer, x, depth + 1);
    if (PyDict_CheckExact(x))
        return depth < MAX_DEPTH && put_dict(writer, x, depth + 1);
    return put_other(writer, x);
}

static PyObject *dump_simple(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "dump_simple takes 3 arguments");
    struct writer writer; /* not zeroed, which would take as long as the rest */
    writer.is_local = args[1], writer.shares_script = args[2] == Py_True;
    writer.seen_count = 0, writer.length = 0;
    if (!(writer.parts = PyList_New(0)))
        return NULL;
    bool is_done = put(&writer, "\x80\x05", 2) && put_object(&writer, args[0], 0) && put(&writer, ".", 1);
    while (writer.seen_count)
        Py_DECREF(writer.seen[--writer.seen_count]);
    PyObject *stream = is_done ? PyBytes_FromStringAndSize(writer.stream, writer.length) : NULL;
    is_done = stream && PyList_Insert(writer.parts, 0, stream) == 0;
    Py_XDECREF(stream);
    if (is_done)
        return writer.parts;
    Py_DECREF(writer.parts);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"dump_simple", (PyCFunction)(void (*)(void))dump_simple, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot memory_slots[] = {{Py_bf_getbuffer, memory_export}, {Py_tp_dealloc, memory_dealloc}, {0, NULL}};
static PyType_Spec memory_spec = {
    "rpcdist._speedups._c.Memory", sizeof(Memory), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, memory_slots,
};

int add_simple(PyObject *module)
{
    if (!(registered_reducers = import_from("copyreg", "dispatch_table"))
        || !(torch_names = import_from("rpcdist._speedups.arrays", "NAMES"))
        || !(function_type = import_from("types", "FunctionType"))
        || !(module_attribute = PyUnicode_InternFromString("__module__"))
        || !(name_attribute = PyUnicode_InternFromString("__name__"))
        || !(qualname_attribute = PyUnicode_InternFromString("__qualname__"))
        || !(main_name = PyUnicode_InternFromString("__main__"))
        || !(memory_type = (PyTypeObject *)PyType_FromSpec(&memory_spec)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
