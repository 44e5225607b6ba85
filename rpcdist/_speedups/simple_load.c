/* Loads the pickles that simple.c writes, and leaves any other to the pickle module. */
#include "speedups.h"

#define MOST_ITEMS 256
#define MOST_MARKS 16

/* Each function returns NULL to give up, with or without an exception. The general pickler follows every global with
   MEMOIZE, which is not known here. So a pickle is given up before it has called any function but simple.c's own. */
struct reader {
    const unsigned char *next, *end;
    PyObject *received; /* the stream, or a tuple of it and its buffers */
    Py_ssize_t next_buffer;
    bool may_call;
    int height, mark_count;
    int marks[MOST_MARKS];
    PyObject *stack[MOST_ITEMS]; /* owned */
};

/* Reads a little-endian number. */
static bool take_number(struct reader *reader, int nbytes, uint64_t *number)
{
    if (reader->end - reader->next < nbytes)
        return false;
    *number = 0;
    for (int i = 0; i < nbytes; i++)
        *number |= (uint64_t)*reader->next++ << 8 * i;
    return true;
}

static PyObject *decode(const char *text, Py_ssize_t nbytes)
{
    return PyUnicode_DecodeUTF8(text, nbytes, "surrogatepass");
}

static PyObject *take_sized(struct reader *reader, int length_bytes, PyObject *(*make)(const char *, Py_ssize_t))
{
    uint64_t nbytes;
    if (!take_number(reader, length_bytes, &nbytes) || nbytes > (uint64_t)(reader->end - reader->next))
        return NULL;
    reader->next += nbytes;
    return make((const char *)reader->next - nbytes, nbytes);
}

static PyObject *take_float(struct reader *reader)
{
    uint64_t bits;
    double number;
    if (!take_number(reader, 8, &bits))
        return NULL;
    bits = __builtin_bswap64(bits);
    memcpy(&number, &bits, sizeof number);
    return PyFloat_FromDouble(number);
}

static PyObject *take_buffer(struct reader *reader)
{
    if (!PyTuple_CheckExact(reader->received) || reader->next_buffer >= Py_SIZE(reader->received))
        return NULL;
    PyObject *buffer = PyTuple_GetItem(reader->received, reader->next_buffer++);
    return buffer == Py_None ? NULL : PyBytes_CheckExact(buffer) ? PyByteArray_FromObject(buffer) : Py_NewRef(buffer);
}

static void drop_above(struct reader *reader, int height)
{
    while (reader->height > height)
        Py_DECREF(reader->stack[--reader->height]);
}

/* Makes a tuple, list or dict of the items above the last mark. */
static PyObject *collect(struct reader *reader, int opcode)
{
    if (!reader->mark_count)
        return NULL;
    int first = reader->marks[--reader->mark_count], count = reader->height - first;
    PyObject **items = reader->stack + first;
    PyObject *made = opcode == 't' ? PyTuple_New(count) : opcode == 'l' ? PyList_New(count) : PyDict_New();
    for (int i = 0; made && i < count; i++) {
        if (opcode != 'd')
            (opcode == 't' ? PyTuple_SetItem : PyList_SetItem)(made, i, Py_NewRef(items[i]));
        else if (++i == count || PyDict_SetItem(made, items[i - 1], items[i]) < 0)
            Py_CLEAR(made);
    }
    drop_above(reader, first);
    return made;
}

/* Importing the module, and the error for a missing name, are left to pickle. */
static PyObject *find_global(PyObject *module_name, PyObject *name)
{
    bool are_names = PyUnicode_CheckExact(module_name) && PyUnicode_CheckExact(name);
    PyObject *module = are_names ? PyImport_GetModule(module_name) : NULL;
    PyObject *found = module && module != Py_None ? PyObject_GetAttr(module, name) : NULL;
    if (!found && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_AttributeError))
        PyErr_Clear();
    Py_XDECREF(module);
    return found;
}

static PyObject *call(PyObject *function, PyObject *args)
{
    return PyTuple_CheckExact(args) ? PyObject_Call(function, args, NULL) : NULL;
}

static PyObject *combine_top_two(struct reader *reader, PyObject *(*combine)(PyObject *, PyObject *))
{
    int first = reader->height - 2;
    if (!reader->may_call || first < (reader->mark_count ? reader->marks[reader->mark_count - 1] : 0))
        return NULL;
    PyObject *made = combine(reader->stack[first], reader->stack[first + 1]);
    drop_above(reader, first);
    return made;
}

static PyObject *make_item(struct reader *reader, int opcode)
{
    uint64_t number;
    switch (opcode) {
    case 'N': /* NONE */
        return Py_NewRef(Py_None);
    case 0x88: /* NEWTRUE */
    case 0x89: /* NEWFALSE */
        return PyBool_FromLong(opcode == 0x88);
    case 'K': /* BININT1 */
        return take_number(reader, 1, &number) ? PyLong_FromLong(number) : NULL;
    case 'J': /* BININT */
        return take_number(reader, 4, &number) ? PyLong_FromLong((int32_t)number) : NULL;
    case 0x8a: /* LONG1 */
        return take_number(reader, 1, &number) && number == 8 && take_number(reader, 8, &number)
                   ? PyLong_FromLongLong((int64_t)number)
                   : NULL;
    case 'G': /* BINFLOAT */
        return take_float(reader);
    case 'X': /* BINUNICODE */
        return take_sized(reader, 4, decode);
    case 'B': /* BINBYTES */
        return take_sized(reader, 4, PyBytes_FromStringAndSize);
    case 0x96: /* BYTEARRAY8 */
        return take_sized(reader, 8, PyByteArray_FromStringAndSize);
    case 0x97: /* NEXT_BUFFER */
        return take_buffer(reader);
    case 't': /* TUPLE */
    case 'l': /* LIST */
    case 'd': /* DICT */
        return collect(reader, opcode);
    case 0x93: /* STACK_GLOBAL */
        return combine_top_two(reader, find_global);
    case 'R': /* REDUCE */
        return combine_top_two(reader, call);
    default:
        return NULL;
    }
}

static PyObject *load(struct reader *reader)
{
    uint64_t opcode;
    if (reader->end - reader->next > MOST_SIMPLE_BYTES) /* a large string would be copied before its MEMOIZE is seen */
        return NULL;
    if (!take_number(reader, 2, &opcode) || opcode != 0x0580) /* PROTO 5 */
        return NULL;
    while (take_number(reader, 1, &opcode) && reader->height < MOST_ITEMS && reader->mark_count < MOST_MARKS) {
        if (opcode == '.') /* STOP */
            return reader->height == 1 && !reader->mark_count ? Py_NewRef(reader->stack[0]) : NULL;
        if (opcode == '(') { /* MARK */
            reader->marks[reader->mark_count++] = reader->height;
            continue;
        }
        PyObject *item = make_item(reader, opcode);
        if (!item)
            break;
        reader->stack[reader->height++] = item;
    }
    return NULL;
}

static PyObject *load_simple(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "load_simple takes 2 arguments");
    PyObject *stream = PyTuple_CheckExact(args[0]) ? PyTuple_GetItem(args[0], 0) : args[0];
    Py_buffer view;
    if (!stream || PyObject_GetBuffer(stream, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    struct reader reader; /* not zeroed, which would take as long as the rest */
    reader.next = view.buf, reader.end = reader.next + view.len;
    reader.received = args[0], reader.next_buffer = 1, reader.may_call = args[1] == Py_True;
    reader.height = reader.mark_count = 0;
    PyObject *loaded = load(&reader);
    drop_above(&reader, 0);
    PyBuffer_Release(&view);
    if (!loaded && !reader.may_call) /* on the I/O thread, where nobody would get the error */
        PyErr_Clear();
    return loaded || PyErr_Occurred() ? loaded : Py_NewRef(Py_NotImplemented);
}

static PyMethodDef functions[] = {
    {"load_simple", (PyCFunction)(void (*)(void))load_simple, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

int add_simple_load(PyObject *module) { return PyModule_AddFunctions(module, functions); }
