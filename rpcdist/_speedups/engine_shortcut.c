/* Takes the place of a group's `_run`, so that a small collective on an idle group runs no more Python code.

   It holds the GIL from its look at the communicator until the result is written, so no other thread, signal handler
   or finalizer can tell that a collective was running: all that changes is `next_seq`. If the others are late or more
   is needed, it takes the communicator's turn as `Communicator.call` would have, and Python goes on from there. */
#include "engine.h"

#define HOLD_GIL_NS 100000

/* The items of the tuple that the shortcut is bound to. */
enum { STATE, RUN, RESUME, REFUSE };

/* The arguments of `_run`. Those of the collective follow. */
enum { FUNCTION, TIMEOUT, PROGRESS, FIRST_ARGUMENT };

static struct {
    PyObject *comm, *engine, *running, *runner, *next_seq, *broken_from, *end_failed;
} names;

static bool is_plain_timeout(PyObject *timeout)
{
    int overflow;
    return timeout == Py_None || (PyFloat_CheckExact(timeout) && PyFloat_AsDouble(timeout) > 0)
           || (PyLong_CheckExact(timeout) && PyLong_AsLongLongAndOverflow(timeout, &overflow) > 0);
}

/* Returns 1 if no collective runs, and none is known to be unable to finish. */
static int is_idle_and_whole(PyObject *comm)
{
    PyObject *running = PyObject_GetAttr(comm, names.running);
    PyObject *broken_from = running ? PyObject_GetAttr(comm, names.broken_from) : NULL;
    int answer = broken_from ? running == Py_None && PyFloat_CheckExact(broken_from) : -1; /* the float is infinity */
    Py_XDECREF(running);
    Py_XDECREF(broken_from);
    return answer;
}

/* Returns the call, if it may post its opening now. NULL with or without an exception. */
static struct call *begin_small(PyObject *comm, PyObject *const *arguments, Py_ssize_t count)
{
    if (count < FIRST_ARGUMENT || arguments[PROGRESS] != Py_None || !is_plain_timeout(arguments[TIMEOUT])
        || loop_is_running())
        return NULL;
    PyObject *found = PyObject_GetAttr(comm, names.engine);
    struct engine *engine = (struct engine *)found;
    struct call *call = NULL;
    if (found && Py_IS_TYPE(found, engine_type))
        call = begin_call(engine, arguments[FUNCTION], arguments + FIRST_ARGUMENT, count - FIRST_ARGUMENT);
    Py_XDECREF(found);
    /* Reading the arguments may have run Python code, so this comes last. */
    if (call
        && !(is_eager(call, longest_part(call, &call->header, engine->link.me)) && is_idle(engine)
             && is_idle_and_whole(comm) == 1))
        Py_CLEAR(call);
    return call;
}

/* Calls `function` with the items of `first`, and then `arguments`. */
static PyObject *call_with(PyObject *function, PyObject *const *first, Py_ssize_t first_count,
                           PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *all = PyTuple_New(first_count + count);
    for (Py_ssize_t i = 0; all && i < first_count + count; i++)
        PyTuple_SetItem(all, i, Py_NewRef(i < first_count ? first[i] : arguments[i - first_count]));
    PyObject *result = all ? PyObject_CallObject(function, all) : NULL;
    Py_XDECREF(all);
    return result;
}

/* Ctrl-C may have struck before any `try` in Python was entered. */
static void end_failed(PyObject *comm, PyObject *seq)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *ended = PyObject_CallMethodObjArgs(comm, names.end_failed, seq, NULL);
    if (ended) {
        Py_DECREF(ended);
        PyErr_Restore(type, value, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
}

static PyObject *run_small(PyObject *bound, PyObject *comm, struct call *call, PyObject *const *arguments,
                           Py_ssize_t count)
{
    PyObject *seq = PyObject_GetAttr(comm, names.next_seq), *result = NULL;
    PyObject *next = seq ? PyLong_FromLongLong(PyLong_AsLongLong(seq) + 1) : NULL;
    if (next && !PyObject_SetAttr(comm, names.next_seq, next)) {
        struct link *link = &call->engine->link;
        bool collects = PyGC_Disable();
        post_opening(call);
        if (poll_until(has_ended, link, call->engine->may_spin, HOLD_GIL_NS) && link->progress == DONE)
            call->verdict = check_headers(call);
        bool is_over = call->verdict == EAGER && !result_needs_python(call);
        PyObject *runner = is_over ? NULL : PyLong_FromUnsignedLong(PyThread_get_thread_ident());
        bool has_turn = !is_over && !PyObject_SetAttr(comm, names.running, seq) && runner
                        && !PyObject_SetAttr(comm, names.runner, runner);
        Py_XDECREF(runner);
        bool has_result = is_over && !end_call(call);
        if (collects)
            PyGC_Enable();
        if (has_result)
            result = finish_result(call);
        if (has_turn) {
            PyObject *first[] = {PyTuple_GetItem(bound, STATE), comm, seq, (PyObject *)call};
            result = call_with(PyTuple_GetItem(bound, RESUME), first, 4, arguments, count);
        }
        if (!is_over && !result)
            end_failed(comm, seq);
    }
    Py_XDECREF(seq);
    Py_XDECREF(next);
    return result;
}

/* Hands Python the error from reading the arguments. The collective must still take its number, and fail everywhere. */
static PyObject *refuse(PyObject *bound, PyObject *const *arguments)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *result = PyObject_CallFunction(PyTuple_GetItem(bound, REFUSE), "OOO[O]", PyTuple_GetItem(bound, STATE),
                                             arguments[FUNCTION], arguments[TIMEOUT], error);
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static PyObject *run(PyObject *bound, PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *state = PyTuple_GetItem(bound, STATE), *comm = PyObject_GetAttr(state, names.comm), *result = NULL;
    if (!comm)
        return NULL;
    struct call *call = begin_small(comm, arguments, count);
    if (call)
        result = run_small(bound, comm, call, arguments, count);
    else if (!PyErr_Occurred())
        result = call_with(PyTuple_GetItem(bound, RUN), &state, 1, arguments, count);
    else if (PyErr_ExceptionMatches(PyExc_Exception))
        result = refuse(bound, arguments);
    Py_XDECREF((PyObject *)call);
    Py_DECREF(comm);
    return result;
}

static PyObject *shortcut(PyObject *Py_UNUSED(module), PyObject *bound)
{
    static PyMethodDef method = {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL};
    PyObject *item;
    return PyArg_ParseTuple(bound, "OOOO", &item, &item, &item, &item) ? PyCFunction_New(&method, bound) : NULL;
}

int add_shortcut(PyObject *module)
{
    static PyMethodDef functions[] = {{"collective_shortcut", shortcut, METH_VARARGS, NULL}, {0}};
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    bool has_names = INTERN(comm) && INTERN(engine) && INTERN(running) && INTERN(runner) && INTERN(next_seq)
                     && INTERN(broken_from) && INTERN(end_failed);
    return has_names ? PyModule_AddFunctions(module, functions) : -1;
}
