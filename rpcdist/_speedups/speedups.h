/* What the files of the compiled module share. */
#ifndef RPCDIST_SPEEDUPS_H
#define RPCDIST_SPEEDUPS_H

#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define CACHE_LINE 64

/* module.c */

/* Grows in a forked child. An object that was made under another value belongs to the parent, and must not be used. */
extern unsigned fork_count;

/* Whether an asyncio loop runs on this thread, or -1 with an exception. */
int loop_is_running(void);

/* Returns a new reference to an attribute of a module, which it imports. */
PyObject *import_from(const char *module, const char *name);

/* wait.c: none of this needs the GIL. */

/* The clock of time.monotonic, in nanoseconds. */
int64_t now_ns(void);

typedef bool (*condition)(void *);

/* Tests `ready` for up to `ns`, and returns whether it held. Without `may_spin` it yields the core between tests. */
bool poll_until(condition ready, void *argument, bool may_spin, int64_t ns);

/* Wakes those who sleep on a condition in shared memory. All zeros is a bell that nobody sleeps on. */
struct bell {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
};

/* Call this after making the condition true. It makes a system call only if somebody sleeps. */
void ring_bell(struct bell *bell);

/* Unless `ready` holds, sleeps until the bell rings, a signal comes or `ns` have passed. Returns whether it holds. */
bool sleep_on_bell(struct bell *bell, condition ready, void *argument, int64_t ns);

/* copy.c: each does what memcpy does. */

void copy_bytes(void *target, const void *source, size_t nbytes);

/* For a slice of a target that would not stay in the cache anyway. It saves reading the target's old contents. */
void copy_past_cache(void *target, const void *source, size_t nbytes);

/* For shared memory that is written again and again. `costs` starts as zeros, and belongs to one writer. */
struct copy_costs {
    float ns_per_byte[2]; /* through the cache, and past it */
    unsigned copies;
};
void copy_to_other_core(struct copy_costs *costs, void *target, const void *source, size_t nbytes);

/* array.c */

enum dtype {
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64,
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, DTYPE_COUNT
};
extern const uint8_t itemsize_of[DTYPE_COUNT];

#define MAX_DIMS 6

/* The memory of a C-contiguous numpy array or CPU tensor, whose dtype is native and in `enum dtype`. */
struct array {
    char *data;
    int64_t nbytes;
    int64_t shape[MAX_DIMS];
    int ndim;
    enum dtype dtype;
    bool is_tensor;
    PyObject *owner; /* keeps the memory alive */
};

/* Returns 1, or 0 if `x` is no such array, or -1 with an exception. After 1, call release_array. It may run Python
   code, and so signal handlers and other threads. */
int take_array(PyObject *x, bool to_write, struct array *array);
void release_array(struct array *array);

/* The size of an array of this dtype and shape, or -1 if they are invalid or it overflows. Fit for a peer's values. */
int64_t array_bytes(int dtype, int ndim, const int64_t *shape);

/* Returns a new array of the `dtype`, `ndim`, `shape` and `is_tensor` in `array`, and fills in the rest as take_array
   does. NULL with an exception. It may run Python code. */
PyObject *new_array(struct array *array);

int add_array(PyObject *module);

/* plain.c */

/* Returns the pickle of a small object that is made only of None, bools, ints, floats, strings, bytes, tuples, lists
   and dicts. NULL with no exception for any other. Neither function runs the user's code. */
PyObject *dump_plain(PyObject *x, int64_t max_bytes);
PyObject *load_plain(const char *data, int64_t nbytes);

int add_plain(PyObject *module);

/* ring.c */

int add_ring(PyObject *module);

/* simple.c, simple_load.c */

#define MOST_SIMPLE_BYTES 8192 /* in a pickle's stream */

int add_simple(PyObject *module);
int add_simple_load(PyObject *module);

/* lane.c, lane_records.c and lane_port.c, which share lane.h */

int add_lane(PyObject *module);
int add_lane_port(PyObject *module);

/* fold.c */

enum fold_op { SUM, PROD, MIN, MAX, MEAN, AND, OR, XOR, OP_COUNT };

/* Combines `count` inputs element by element, in their order. `out` may be one of them, and none need be aligned. */
typedef void (*fold_function)(void *out, const void *const *inputs, size_t count, size_t elements);

/* NULL if the op makes no sense for the dtype, its result has another dtype, or its bits might differ from numpy's. */
fold_function find_fold(enum fold_op op, enum dtype dtype);

int add_fold(PyObject *module);

/* engine*.c: see engine.h. */

int add_engine(PyObject *module);
int add_shortcut(PyObject *module);

#endif
