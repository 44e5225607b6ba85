/* The module itself. Each other file adds its own names to it. */
#include "speedups.h"

#include <pthread.h>

unsigned fork_count;
static PyObject *get_running_loop;

static void count_fork(void) { fork_count++; }

int loop_is_running(void)
{
    PyObject *loop = PyObject_CallNoArgs(get_running_loop);
    if (!loop)
        return -1;
    bool is_running = loop != Py_None;
    Py_DECREF(loop);
    return is_running;
}

PyObject *import_from(const char *module, const char *name)
{
    PyObject *imported = PyImport_ImportModule(module);
    if (!imported)
        return NULL;
    PyObject *value = PyObject_GetAttrString(imported, name);
    Py_DECREF(imported);
    return value;
}

static int (*const parts[])(PyObject *) = {
    add_array,
    add_plain,
    add_ring,
    add_simple,
    add_simple_load,
    add_lane,
    add_lane_port,
    add_fold,
    add_engine,
    add_shortcut,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rpcdist._speedups._c", .m_size = -1};

PyMODINIT_FUNC PyInit__c(void)
{
    if (!(get_running_loop = import_from("asyncio", "_get_running_loop")))
        return NULL;
    if (pthread_atfork(NULL, NULL, count_fork))
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0)
            Py_CLEAR(module);
    return module;
}
