/* Two byte streams between two processes, one each way, in shared memory. _transport/data/ring.py drives it. */
#include "speedups.h"

#include <sys/mman.h>
#include <sys/stat.h>

#define CAPACITY (512 * 1024) /* of each stream */
#define HEADER_BYTES 4096
#define MAPPED_BYTES (HEADER_BYTES + 2 * CAPACITY)

#define STEP_BYTES (32 * 1024) /* published at a time, so that the two ends copy at once */
#define POLL_NS 20000

/* Each field has its own pair of cache lines, since processors fetch them in pairs. */
#define APART _Alignas(2 * CACHE_LINE)

/* What one end publishes. The counts only grow. */
struct end {
    APART _Atomic uint64_t written;
    APART _Atomic uint64_t read;
    APART struct bell bell; /* this end sleeps on it */
};

struct header {
    struct end ends[2];
    APART _Atomic uint32_t is_shut;
};
_Static_assert(sizeof(struct header) <= HEADER_BYTES, "the streams would overlap the header");

typedef struct {
    PyObject_HEAD
    struct header *header; /* NULL once unmapped */
    struct end *mine, *theirs;
    char *out, *in;
    uint64_t written, read; /* this end's counts, which it never reads back */
    uint64_t room, unread;  /* as of the last look at the other end's counts */
    PyObject *error_class, *error_argument; /* what a shut ring raises */
    struct copy_costs costs;
    unsigned fork_count;
    int users; /* the methods under way, which keep the memory mapped */
    bool may_spin, is_writing, is_closed;
} Ring;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Refreshes `room` or `unread`. A count that cannot be true shuts the ring. */
static uint64_t available(Ring *ring)
{
    uint64_t used = ring->is_writing ? ring->written - atomic_load_explicit(&ring->theirs->read, memory_order_acquire)
                                     : atomic_load_explicit(&ring->theirs->written, memory_order_acquire) - ring->read;
    if (used > CAPACITY) {
        atomic_store(&ring->header->is_shut, 1);
        return 0;
    }
    return ring->is_writing ? (ring->room = CAPACITY - used) : (ring->unread = used);
}

static bool is_ready(void *argument)
{
    Ring *ring = argument;
    return available(ring) || atomic_load(&ring->header->is_shut);
}

static void publish(Ring *ring)
{
    if (ring->is_writing)
        atomic_store_explicit(&ring->mine->written, ring->written, memory_order_release);
    else
        atomic_store_explicit(&ring->mine->read, ring->read, memory_order_release);
    ring_bell(&ring->theirs->bell);
}

/* Copies what can be copied now, up to one step, and returns how much. */
static uint64_t step(Ring *ring, char *data, uint64_t nbytes)
{
    uint64_t *count = ring->is_writing ? &ring->written : &ring->read;
    uint64_t *known = ring->is_writing ? &ring->room : &ring->unread;
    uint64_t at = *count % CAPACITY;
    nbytes = least(least(nbytes, STEP_BYTES), least(*known ? *known : available(ring), CAPACITY - at));
    if (ring->is_writing)
        copy_to_other_core(&ring->costs, ring->out + at, data, nbytes);
    else
        copy_bytes(data, ring->in + at, nbytes);
    *count += nbytes;
    *known -= nbytes;
    return nbytes;
}

static int raise_shut(Ring *ring)
{
    PyErr_SetObject(ring->error_class, ring->error_argument);
    return -1;
}

/* Moves all the bytes, and calls `wait()` whenever the other end holds that up. The caller publishes the last step. */
static int move(Ring *ring, char *data, uint64_t nbytes, PyObject *wait)
{
    for (uint64_t done = 0; done < nbytes;) {
        /* Read first: all that was written before the ring was shut must still arrive. */
        bool was_shut = atomic_load(&ring->header->is_shut);
        if (was_shut && ring->is_writing)
            return raise_shut(ring);
        uint64_t before = done;
        if (nbytes - done <= STEP_BYTES) {
            done += step(ring, data + done, nbytes - done);
        } else {
            Py_BEGIN_ALLOW_THREADS
            for (uint64_t moved = 1; moved && done < nbytes; done += moved) {
                if (ring->may_spin)
                    poll_until(is_ready, ring, true, POLL_NS);
                moved = step(ring, data + done, nbytes - done);
                publish(ring);
            }
            Py_END_ALLOW_THREADS
        }
        if (done > before)
            continue;
        if (was_shut)
            return raise_shut(ring);
        publish(ring);
        PyObject *result = PyObject_CallNoArgs(wait);
        Py_XDECREF(result);
        if (!result)
            return -1;
        if (ring->fork_count != fork_count) /* a signal handler forked */
            return raise_shut(ring);
    }
    return 0;
}

static bool is_mapped(Ring *ring) { return ring->header && ring->fork_count == fork_count; }

static int enter(Ring *ring)
{
    if (ring->is_closed || !is_mapped(ring))
        return raise_shut(ring);
    ring->users++;
    return 0;
}

static void unmap_if_closed(Ring *ring)
{
    if (ring->is_closed && !ring->users && is_mapped(ring)) {
        munmap(ring->header, MAPPED_BYTES);
        ring->header = NULL;
    }
}

static void leave(Ring *ring)
{
    ring->users--;
    unmap_if_closed(ring);
}

static int begin(Ring *ring, bool is_writing, Py_ssize_t count, Py_ssize_t fewest)
{
    if (count < fewest) {
        PyErr_SetString(PyExc_TypeError, "too few arguments");
        return -1;
    }
    ring->is_writing = is_writing;
    return enter(ring);
}

static PyObject *finish(Ring *ring, int status, PyObject *result)
{
    if (status < 0)
        Py_CLEAR(result);
    else
        publish(ring);
    leave(ring);
    return result;
}

static int move_buffers(Ring *ring, PyObject *const *buffers, Py_ssize_t count, PyObject *wait)
{
    int status = 0;
    for (Py_ssize_t i = 0; !status && i < count; i++) {
        Py_buffer view;
        if (PyObject_GetBuffer(buffers[i], &view, ring->is_writing ? PyBUF_SIMPLE : PyBUF_WRITABLE) < 0)
            return -1;
        status = move(ring, view.buf, view.len, wait);
        PyBuffer_Release(&view);
    }
    return status;
}

static PyObject *ring_send(Ring *ring, PyObject *const *args, Py_ssize_t count)
{
    if (begin(ring, true, count, 2) < 0)
        return NULL;
    int64_t length = PyBytes_Size(args[1]);
    int status = length < 0 ? -1 : move(ring, (char *)&length, sizeof length, args[0]);
    if (!status)
        status = move_buffers(ring, args + 1, count - 1, args[0]);
    return finish(ring, status, Py_NewRef(Py_None));
}

static PyObject *ring_receive(Ring *ring, PyObject *const *args, Py_ssize_t count)
{
    if (begin(ring, false, count, 2) < 0)
        return NULL;
    uint64_t length = 0;
    Py_ssize_t limit = PyLong_AsSsize_t(args[1]);
    int status = limit == -1 && PyErr_Occurred() ? -1 : move(ring, (char *)&length, sizeof length, args[0]);
    if (!status && (limit < 0 || length > (uint64_t)limit))
        status = raise_shut(ring);
    PyObject *frame = status ? NULL : PyBytes_FromStringAndSize(NULL, length);
    return finish(ring, frame ? move(ring, PyBytes_AsString(frame), length, args[0]) : -1, frame);
}

static PyObject *ring_receive_into(Ring *ring, PyObject *const *args, Py_ssize_t count)
{
    if (begin(ring, false, count, 1) < 0)
        return NULL;
    return finish(ring, move_buffers(ring, args + 1, count - 1, args[0]), Py_NewRef(Py_None));
}

static PyObject *ring_poll(Ring *ring, PyObject *milliseconds)
{
    int64_t ms = PyLong_AsLongLong(milliseconds);
    if ((ms == -1 && PyErr_Occurred()) || enter(ring) < 0)
        return NULL;
    bool found;
    Py_BEGIN_ALLOW_THREADS
    if (ms > 0)
        found = sleep_on_bell(&ring->mine->bell, is_ready, ring, (int64_t)least(ms, INT32_MAX) * 1000000);
    else
        found = poll_until(is_ready, ring, true, ring->may_spin ? POLL_NS : 0);
    Py_END_ALLOW_THREADS
    leave(ring);
    return PyBool_FromLong(found);
}

static PyObject *ring_shut(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    if (is_mapped(ring)) {
        atomic_store(&ring->header->is_shut, 1);
        ring_bell(&ring->mine->bell);
        ring_bell(&ring->theirs->bell);
    }
    Py_RETURN_NONE;
}

static PyObject *ring_close(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    PyObject *none = ring_shut(ring, NULL);
    ring->is_closed = true;
    unmap_if_closed(ring);
    return none;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int descriptor, is_second, may_spin;
    PyObject *error_class, *error_argument;
    struct stat status;
    if (!PyArg_ParseTuple(args, "ippOO", &descriptor, &is_second, &may_spin, &error_class, &error_argument))
        return NULL;
    if (fstat(descriptor, &status) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    if (status.st_size != MAPPED_BYTES)
        return PyErr_Format(PyExc_OSError, "a ring has %d bytes", MAPPED_BYTES);
    char *memory = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    bool is_private = madvise(memory, MAPPED_BYTES, MADV_DONTFORK) == 0;
    Ring *ring = (Ring *)(is_private ? PyType_GenericAlloc(type, 0) : PyErr_SetFromErrno(PyExc_OSError));
    if (!ring) {
        munmap(memory, MAPPED_BYTES);
        return NULL;
    }
    ring->header = (struct header *)memory;
    ring->mine = &ring->header->ends[is_second];
    ring->theirs = &ring->header->ends[!is_second];
    ring->out = memory + HEADER_BYTES + is_second * CAPACITY;
    ring->in = memory + HEADER_BYTES + !is_second * CAPACITY;
    ring->fork_count = fork_count;
    ring->may_spin = may_spin;
    ring->error_class = Py_NewRef(error_class);
    ring->error_argument = Py_NewRef(error_argument);
    return (PyObject *)ring;
}

static void ring_dealloc(Ring *ring)
{
    PyTypeObject *type = Py_TYPE((PyObject *)ring);
    Py_DECREF(ring_close(ring, NULL));
    Py_DECREF(ring->error_class);
    Py_DECREF(ring->error_argument);
    PyObject_Free(ring);
    Py_DECREF(type);
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))ring_##name, flags, NULL}

static PyMethodDef methods[] = {
    METHOD(send, METH_FASTCALL), METHOD(receive, METH_FASTCALL), METHOD(receive_into, METH_FASTCALL),
    METHOD(poll, METH_O),        METHOD(shut, METH_NOARGS),      METHOD(close, METH_NOARGS),
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, ring_new}, {Py_tp_dealloc, ring_dealloc}, {Py_tp_methods, methods}, {0, NULL},
};
static PyType_Spec spec = {"rpcdist._speedups._c.Ring", sizeof(Ring), 0, Py_TPFLAGS_DEFAULT, slots};

int add_ring(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyModule_AddObjectRef(module, "Ring", type) : -1;
    Py_XDECREF(type);
    return status < 0 ? -1 : PyModule_AddIntConstant(module, "RING_BYTES", MAPPED_BYTES);
}
