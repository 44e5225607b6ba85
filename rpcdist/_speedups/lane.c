/* A lane's bytes, which go through two rings in shared memory or over a TCP socket, and its Python type. */
#include "lane.h"

#include <errno.h>
#include <structmember.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define STATE_BYTES (64 << 10) /* whole pages on every system */
#define FILE_BYTES (STATE_BYTES + 2 * LANE_BYTES)
#define MAPPED_BYTES (STATE_BYTES + 4 * LANE_BYTES)

/* A ring's ends tell each other of their progress this often, so that they copy at the same time. */
#define STEP_BYTES (32 << 10)

#define UNCACHED_BYTES (8 << 20) /* an array of this size would not stay in the cache */
#define PREFETCH_BYTES 512
#define READ_AHEAD_BYTES (LANE_EAGER_BYTES + 4 * CACHE_LINE)
#define VERDICT_TRIES 1000

PyTypeObject *lane_type;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Returns how many bytes a call on a socket has moved. Its end, or an error that will not pass, breaks the lane. */
static int64_t moved(Lane *lane, ssize_t result)
{
    if (!result || (result < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM))
        lane->is_broken = true;
    return result < 0 ? 0 : result;
}

/* Each side writes, fences and then reads what the other wrote, so at least one of them sees the other. */

void lane_arm(_Atomic uint32_t *sleeps)
{
    atomic_store(sleeps, 1);
    atomic_thread_fence(memory_order_seq_cst);
}

static void wake(_Atomic uint32_t *sleeps, int fd)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(sleeps, memory_order_relaxed) && atomic_exchange(sleeps, 0)
        && send(fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        atomic_store(sleeps, 1);
}

void lane_clear_bell(Lane *lane, int fd)
{
    char rings[64];
    if (lane->in)
        moved(lane, recv(fd, rings, sizeof rings, MSG_DONTWAIT));
}

/* Writing */

static int64_t write_ring(Lane *lane, const struct iovec *parts, int count, int64_t wanted)
{
    uint64_t head = lane->head;
    wanted = wanted < 3 * STEP_BYTES / 2 ? wanted : STEP_BYTES;
    if (head - lane->known_tail + wanted > LANE_BYTES) {
        uint64_t tail = atomic_load_explicit(&lane->out->tail, memory_order_acquire);
        if (head - tail > LANE_BYTES) {
            lane->is_broken = true;
            return 0;
        }
        lane->known_tail = tail;
        if (head - tail + wanted > LANE_BYTES)
            return 0;
    }
    char *place = lane->out_bytes + head % LANE_BYTES;
    for (int64_t i = 0, left = wanted; i < count; i++) {
        int64_t nbytes = least(left, parts[i].iov_len);
        copy_to_other_core(&lane->copy_costs, place, parts[i].iov_base, nbytes);
        place += nbytes;
        left -= nbytes;
    }
    atomic_store_explicit(&lane->out->head, head + wanted, memory_order_release);
    wake(&lane->out->reader_sleeps, lane->data_fd);
    return wanted;
}

int64_t lane_write(Lane *lane, struct iovec *parts, int count, int64_t skip)
{
    int64_t wanted = 0;
    for (int i = 0; i < count; i++) {
        int64_t skipped = least(skip, parts[i].iov_len);
        parts[i] = (struct iovec){(char *)parts[i].iov_base + skipped, parts[i].iov_len - skipped};
        skip -= skipped;
        wanted += parts[i].iov_len;
    }
    if (!wanted)
        return 0;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    int64_t written = lane->out ? write_ring(lane, parts, count, wanted)
                                : moved(lane, sendmsg(lane->data_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
    atomic_store_explicit(&lane->head, lane->head + written, memory_order_release);
    return written;
}

/* Reading */

static int64_t unread(Lane *lane) { return lane->known_head - lane->tail; }

static char *first_unread(Lane *lane)
{
    return lane->in_bytes + (lane->in ? lane->tail % LANE_BYTES : lane->tail - lane->base);
}

static void fill(Lane *lane, int64_t read_ahead)
{
    if (lane->in) {
        uint64_t head = atomic_load_explicit(&lane->in->head, memory_order_acquire);
        if (head - lane->tail > LANE_BYTES)
            lane->is_broken = true;
        else
            lane->known_head = head;
        return;
    }
    if (!unread(lane) || lane->known_head - lane->base + read_ahead > LANE_BYTES) {
        memmove(lane->in_bytes, first_unread(lane), unread(lane));
        lane->base = lane->tail;
    }
    char *end = first_unread(lane) + unread(lane);
    lane->known_head += moved(lane, recv(lane->data_fd, end, read_ahead, MSG_DONTWAIT));
}

const char *lane_peek(Lane *lane, int64_t nbytes)
{
    /* Behind the trailer of an offer's chunk comes the next chunk, which is best read straight into its place. */
    if (unread(lane) < nbytes)
        fill(lane, lane->reader.is_open && lane->reader.target ? nbytes - unread(lane) : READ_AHEAD_BYTES);
    return unread(lane) < nbytes ? NULL : first_unread(lane);
}

void lane_consume(Lane *lane, int64_t nbytes)
{
    uint64_t tail = lane->tail + nbytes;
    atomic_store_explicit(&lane->tail, tail, memory_order_release);
    if (lane->in) {
        atomic_store_explicit(&lane->in->tail, tail, memory_order_release);
        wake(&lane->in->writer_sleeps, lane->verdict_fd);
    }
}

int64_t lane_read(Lane *lane, char *target, int64_t nbytes)
{
    if (!lane->in && target && !unread(lane)) {
        struct iovec parts[] = {{target, nbytes}, {lane->in_bytes, CACHE_LINE}}; /* the second is for the trailer */
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        int64_t got = moved(lane, recvmsg(lane->data_fd, &message, MSG_DONTWAIT));
        lane->known_head += got;
        lane_consume(lane, least(got, nbytes));
        lane->base = lane->tail;
        return least(got, nbytes);
    }
    if (!lane_peek(lane, 1))
        return 0;
    nbytes = least(nbytes, unread(lane));
    if (lane->in && nbytes >= 3 * STEP_BYTES / 2)
        nbytes = STEP_BYTES;
    bool is_cached = lane->reader.header.nbytes < UNCACHED_BYTES;
    if (target)
        (is_cached ? copy_bytes : copy_past_cache)(target, first_unread(lane), nbytes);
    lane_consume(lane, nbytes);
    return nbytes;
}

bool lane_has_news(Lane *lane, uint64_t known)
{
    if (lane->in) {
        uint64_t nbytes = atomic_load_explicit(&lane->in->head, memory_order_relaxed) - known;
        /* Else the header's cache miss would come before the trailer's, and both only once the reader has the GIL. */
        for (uint64_t at = 0; at < nbytes && at < PREFETCH_BYTES; at += CACHE_LINE)
            __builtin_prefetch(lane->in_bytes + (known + at) % LANE_BYTES);
        return nbytes;
    }
    /* Unlike recv, poll does not take the socket's lock, for which arriving packets would have to wait. */
    return poll(&(struct pollfd){lane->data_fd, POLLIN, 0}, 1, 0) > 0;
}

/* Verdicts */

bool lane_answer(Lane *lane, uint64_t number, enum verdict verdict)
{
    uint64_t open = 4 * number + OPEN, word = 4 * number + verdict;
    if (lane->in) {
        bool counts = atomic_compare_exchange_strong(&lane->in->verdict, &open, word);
        wake(&lane->in->writer_sleeps, lane->verdict_fd);
        return counts;
    }
    /* This socket is never full, so only a kernel that is short of memory takes less than all. */
    size_t sent = 0;
    for (int tries = 0; sent < sizeof word && !lane->is_broken; tries++) {
        if (tries)
            usleep(1000);
        const char *rest = (char *)&word + sent;
        sent += moved(lane, send(lane->verdict_fd, rest, sizeof word - sent, MSG_DONTWAIT | MSG_NOSIGNAL));
        if (tries == VERDICT_TRIES)
            lane->is_broken = true;
    }
    return true;
}

enum verdict lane_verdict(Lane *lane)
{
    if (lane->out)
        lane->verdict_word = atomic_load(&lane->out->verdict);
    else if (poll(&(struct pollfd){lane->verdict_fd, POLLIN, 0}, 1, 0) > 0) {
        size_t have = lane->verdict_bytes;
        have += moved(lane, recv(lane->verdict_fd, (char *)&lane->verdict_word + have, 8 - have, MSG_DONTWAIT));
        lane->verdict_bytes = have % 8;
    }
    return !lane->verdict_bytes && lane->verdict_word / 4 == lane->offers ? lane->verdict_word % 4 : OPEN;
}

/* The Python type */

static size_t mapped_bytes(Lane *lane) { return lane->in ? MAPPED_BYTES : LANE_BYTES; }

/* Each ring is mapped twice in a row, so that what wraps around its end is still in one piece. */
static bool map_memory(Lane *lane, int memfd, bool is_first)
{
    struct stat status;
    if (memfd >= 0 && (fstat(memfd, &status) < 0 || status.st_size != FILE_BYTES))
        return errno = EINVAL, false;
    int access = PROT_READ | PROT_WRITE;
    char *memory = mmap(NULL, memfd < 0 ? LANE_BYTES : MAPPED_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    lane->memory = lane->in_bytes = memory;
    if (memfd >= 0) {
        lane->in = (struct ring *)memory + is_first;
        lane->out = (struct ring *)memory + !is_first;
        lane->in_bytes = memory + STATE_BYTES + is_first * 2 * LANE_BYTES;
        lane->out_bytes = memory + STATE_BYTES + !is_first * 2 * LANE_BYTES;
        if (mmap(memory, STATE_BYTES, access, MAP_SHARED | MAP_FIXED, memfd, 0) == MAP_FAILED)
            return false;
        for (int copy = 0; copy < 4; copy++)
            if (mmap(memory + STATE_BYTES + copy * LANE_BYTES, LANE_BYTES, access, MAP_SHARED | MAP_FIXED, memfd,
                     STATE_BYTES + copy / 2 * LANE_BYTES) == MAP_FAILED)
                return false;
        if (!lane->peer_pid)
            lane->in->refuses_direct = true;
    }
    return madvise(memory, mapped_bytes(lane), MADV_DONTFORK) == 0;
}

static PyObject *lane_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int data_fd, verdict_fd, memfd, is_first, peer_pid;
    long long max_bytes;
    unsigned long long cookie;
    if (!PyArg_ParseTuple(args, "iiipiLK", &data_fd, &verdict_fd, &memfd, &is_first, &peer_pid, &max_bytes, &cookie))
        return NULL;
    Lane *lane = (Lane *)PyType_GenericAlloc(type, 0);
    if (!lane)
        return NULL;
    lane->forks = fork_count;
    lane->peer_pid = peer_pid;
    lane->max_bytes = max_bytes;
    lane->cookie = cookie;
    lane->stash_end = &lane->stash;
    lane->data_fd = lane->verdict_fd = -1;
    if ((lane->kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 || !map_memory(lane, memfd, is_first)) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(lane);
        return NULL;
    }
    lane->data_fd = data_fd;
    lane->verdict_fd = verdict_fd;
    return (PyObject *)lane;
}

/* An operation holds its lane, so the descriptors and the memory last as long as any thread uses them. */
static void lane_dealloc(PyObject *self)
{
    Lane *lane = (Lane *)self;
    PyTypeObject *type = Py_TYPE(self);
    while (lane->stash)
        unstash(lane, &lane->stash);
    if (lane->memory && lane->forks == fork_count)
        munmap(lane->memory, mapped_bytes(lane));
    for (int *fd = (int[]){lane->data_fd, lane->verdict_fd, lane->kick_fd}, i = 0; i < 3; i++)
        if (fd[i] >= 0 && lane->forks == fork_count) /* a child may have closed it, and used the number again */
            close(fd[i]);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *lane_kick(PyObject *self, PyObject *Py_UNUSED(unused))
{
    Lane *lane = (Lane *)self;
    lane->kicks++;
    if (lane->waiter_sleeps && lane->forks == fork_count)
        eventfd_write(lane->kick_fd, 1);
    Py_RETURN_NONE;
}

static PyObject *lane_close(PyObject *self, PyObject *unused)
{
    Lane *lane = (Lane *)self;
    lane->is_broken = true;
    if (lane->forks == fork_count) {
        shutdown(lane->data_fd, SHUT_RDWR);
        shutdown(lane->verdict_fd, SHUT_RDWR);
    }
    return lane_kick(self, unused);
}

static PyObject *get_counter(PyObject *self, void *offset)
{
    return PyLong_FromUnsignedLongLong(*(_Atomic uint64_t *)((char *)self + (size_t)offset));
}

static PyObject *get_is_broken(PyObject *self, void *Py_UNUSED(unused))
{
    return PyBool_FromLong(((Lane *)self)->is_broken);
}

static PyMethodDef methods[] = {
    {"collect", lane_collect, METH_O, NULL},
    {"take_stash", lane_take_stash, METH_NOARGS, NULL},
    {"kick", lane_kick, METH_NOARGS, NULL},
    {"close", lane_close, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"data_fd", T_INT, offsetof(Lane, data_fd), READONLY, NULL},
    {"epoch", T_ULONGLONG, offsetof(Lane, epoch), 0, NULL},
    {"seen_epoch", T_ULONGLONG, offsetof(Lane, seen_epoch), 0, NULL},
    {"credit", T_LONGLONG, offsetof(Lane, credit), 0, NULL},
    {"consumed", T_LONGLONG, offsetof(Lane, consumed), 0, NULL},
    {"is_diverted", T_BOOL, offsetof(Lane, is_diverted), 0, NULL},
    {"keeps_until", T_DOUBLE, offsetof(Lane, keeps_until), 0, NULL},
    {0},
};

static PyGetSetDef getters[] = {
    {"head", get_counter, NULL, NULL, (void *)offsetof(Lane, head)},
    {"whole", get_counter, NULL, NULL, (void *)offsetof(Lane, whole)},
    {"tail", get_counter, NULL, NULL, (void *)offsetof(Lane, tail)},
    {"direct_sent", get_counter, NULL, NULL, (void *)offsetof(Lane, direct_sent)},
    {"direct_received", get_counter, NULL, NULL, (void *)offsetof(Lane, direct_received)},
    {"is_broken", get_is_broken, NULL, NULL, NULL},
    {0},
};

int add_lane(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_new, lane_new},    {Py_tp_dealloc, lane_dealloc}, {Py_tp_methods, methods},
        {Py_tp_members, members}, {Py_tp_getset, getters},       {0},
    };
    static PyType_Spec spec = {"rpcdist._speedups._c.Lane", sizeof(Lane), 0, Py_TPFLAGS_DEFAULT, slots};
    if (!(lane_type = (PyTypeObject *)PyType_FromSpec(&spec)) || PyModule_AddType(module, lane_type) < 0)
        return -1;
    return PyModule_AddIntConstant(module, "LANE_FILE_BYTES", FILE_BYTES);
}
