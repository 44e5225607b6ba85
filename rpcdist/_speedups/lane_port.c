/* A group's blocking send, recv and sendrecv over lanes.
 *
 * They do only what is usual and soon done. In every other case they undo what they have begun and return an
 * `Unfinished`, and Python does the operation.
 */
#include "lane.h"

#include <math.h>
#include <sys/eventfd.h>

#define SPIN_NS 300000
#define ROOM_NS MILLISECOND          /* an eager send waits this long for room, and then asks for it */
#define MADE_ROOM_NS (10 * MILLISECOND) /* and after this long takes the control channel */
#define KEEP_SECONDS 5.0             /* _KEEP_SECONDS in receiver.py */
#define MAX_PASSED 1024              /* how many other messages a recv looks through */

typedef struct {
    PyObject_HEAD
    PyObject *group;      /* its id */
    PyObject *ranks;      /* maps the ranks that may be named to world ranks */
    PyObject *lanes;      /* a dict of a Lane or None by world rank */
    PyObject *queues;     /* a dict of the addresses whose messages and receives Python has */
    PyObject *closed;     /* a set of groups' ids */
    PyObject *may_send, *may_receive, *nudge, *pickle, *unfinished;
    char id[GROUP_ID_BYTES];
    long long max_bytes, report_bytes;
    int may_spin;
    unsigned forks;
} Port;

#define EACH_OBJECT(f) \
    f(group) f(ranks) f(lanes) f(queues) f(closed) f(may_send) f(may_receive) f(nudge) f(pickle) f(unfinished)

enum state {
    DONE,    /* also of a half that the operation does not have */
    LEFT,    /* to Python */
    LOOKING, /* for its message; or, of a send, finishing a withdrawn record */
    MOVING,
    FOUND,   /* an eager message, which a sendrecv takes only after its send */
};

struct half {
    enum state state;
    Lane *lane;
    PyObject *peer; /* its world rank */
    struct array array;
    PyObject *object; /* the bytes to send; or `out`, or the object received */
};

struct operation {
    Port *port;
    PyObject *tag_object;
    int64_t tag;
    double seconds;
    int64_t began_at, moved_at;
    struct half send, recv;

    struct header header; /* of the send */
    const char *source;
    PyObject *pickled; /* what `Port.pickle` made of the object, so that Python need not pickle it again */
    uint64_t direct_reads;

    enum kind kind; /* of the message received */
    bool has_out;
    bool needs_gil, has_rung;
    enum next awaited;
    uint64_t known_head;
    unsigned kicks;
};

static bool works(Lane *lane) { return lane->forks == fork_count && !lane->is_broken; }

static bool is_active(const struct half *half) { return half->state == LOOKING || half->state == MOVING; }

static bool is_closed(Port *port) { return PySet_Size(port->closed) && PySet_Contains(port->closed, port->group); }

/* The functions that return an int give 1 to go on, 0 to leave the operation to Python, and -1 with an exception. */

static int ask(PyObject *function, PyObject *first, PyObject *second)
{
    PyObject *answer = PyObject_CallFunctionObjArgs(function, first, second, NULL);
    int is_yes = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return is_yes;
}

static int begin(struct operation *op, PyObject *port, PyObject *tag, PyObject *timeout)
{
    memset(op, 0, sizeof *op);
    op->port = (Port *)port;
    op->tag_object = tag;
    int overflow = 1;
    if (PyLong_CheckExact(tag))
        op->tag = PyLong_AsLongLongAndOverflow(tag, &overflow);
    op->seconds = PyFloat_CheckExact(timeout) ? PyFloat_AsDouble(timeout) : -1;
    return !overflow && op->seconds >= 0 && op->port->forks == fork_count && !is_closed(op->port);
}

static Lane *find_lane(Port *port, struct half *half, PyObject *rank)
{
    half->peer = PyLong_CheckExact(rank) ? PyDict_GetItem(port->ranks, rank) : NULL;
    PyObject *lane = half->peer ? PyDict_GetItem(port->lanes, half->peer) : NULL;
    return lane && Py_TYPE(lane) == lane_type && works((Lane *)lane) ? (Lane *)lane : NULL;
}

/* Sending */

/* Finds the bytes of an object that is no plain array. Without a lane it leaves even the pickling to Python. */
static int pickle(struct operation *op, PyObject *x, bool has_lane)
{
    struct half *send = &op->send;
    if (!(send->object = dump_plain(x, LANE_EAGER_BYTES - 1))) {
        if (!has_lane || PyErr_Occurred()
            || !(op->pickled = PyObject_CallFunctionObjArgs(op->port->pickle, x, send->peer, NULL)))
            return PyErr_Occurred() ? -1 : 0;
        PyObject *bytes = PyTuple_Check(op->pickled) ? PyTuple_GetItem(op->pickled, 0) : Py_None;
        if (!bytes || !PyBytes_CheckExact(bytes) || PyBytes_Size(bytes) >= LANE_EAGER_BYTES)
            return bytes ? 0 : -1;
        send->object = Py_NewRef(bytes);
        op->header.kind = OBJECT;
    }
    op->header.nbytes = PyBytes_Size(send->object);
    op->source = PyBytes_AsString(send->object);
    return 1;
}

static int describe(struct operation *op, PyObject *x, bool has_lane)
{
    struct array *array = &op->send.array;
    struct header *header = &op->header;
    int is_array = take_array(x, false, array);
    if (is_array <= 0)
        return is_array ? -1 : pickle(op, x, has_lane);
    header->kind = array->is_tensor ? TENSOR : NDARRAY;
    header->dtype = array->dtype;
    header->ndim = array->ndim;
    header->nbytes = array->nbytes;
    for (int axis = 0; axis < header->ndim; axis++)
        header->shape[axis] = array->shape[axis];
    op->source = array->data;
    return header->nbytes >= 0;
}

static int prepare_send(struct operation *op, PyObject *x, PyObject *to)
{
    Port *port = op->port;
    struct half *send = &op->send;
    struct header *header = &op->header;
    send->state = LEFT;
    bool has_lane = find_lane(port, send, to);
    int answer = send->peer ? describe(op, x, has_lane) : 0;
    if (answer < 0 || !send->peer || (!answer && has_lane))
        return answer;

    Lane *lane = find_lane(port, send, to); /* again after each call that may run Python code */
    int must_ask = !lane || lane->credit <= 0 ? 1 : loop_is_running();
    if (must_ask) {
        int may_send = must_ask < 0 ? -1 : ask(port->may_send, send->peer, NULL);
        if (may_send <= 0)
            return may_send;
        lane = find_lane(port, send, to);
    }
    if (!answer || !lane || lane->credit <= 0 || lane->is_writing || header->nbytes > lane->max_bytes)
        return 0;
    header->epoch = lane->epoch;
    header->tag = op->tag;
    memcpy(header->group, port->id, GROUP_ID_BYTES);
    if (header->nbytes < LANE_EAGER_BYTES)
        header->form = EAGER;
    else if (!lane->out)
        header->form = op->seconds < INFINITY ? CONFIRMED : STREAMED;
    else {
        /* The receiver reads the sender's memory, unless both have a core and nothing else to copy. */
        bool has_idle_core = port->may_spin && !op->recv.lane;
        bool is_direct = header->nbytes > LANE_BYTES && !has_idle_core && !lane->out->refuses_direct;
        header->form = is_direct ? DIRECT : STREAMED;
    }
    send->lane = (Lane *)Py_NewRef((PyObject *)lane);
    lane->is_writing = true;
    send->state = LOOKING;
    return 1;
}

/* Returns whether it made progress. It needs no GIL. */
static bool step_send(struct operation *op)
{
    struct half *send = &op->send;
    Lane *lane = send->lane;
    struct writer *writer = &lane->writer;
    if (send->state == LOOKING) {
        if (writer->is_open)
            return push_record(lane);
        writer->header = op->header;
        begin_record(lane, op->source);
        send->state = MOVING;
    }
    bool has_moved = writer->is_open && push_record(lane);
    if (op->header.form == EAGER) {
        send->state = writer->is_open ? MOVING : DONE;
        return has_moved;
    }
    enum verdict verdict = lane_verdict(lane);
    if (verdict == TAKEN || verdict == DECLINED) {
        withdraw_record(lane);
        send->state = verdict == TAKEN ? DONE : LEFT;
        return true;
    }
    if (verdict == ALL_READ && writer->holds_mark) {
        writer->holds_mark = false;
        return true;
    }
    if (op->header.form == DIRECT && op->direct_reads != lane->out->direct_reads) {
        op->direct_reads = lane->out->direct_reads;
        return true;
    }
    return has_moved;
}

/* Receiving */

/* Whether this receive is the next in line for its address, as far as Python knows of any. */
static int is_next(struct operation *op, bool must_ask)
{
    Port *port = op->port;
    Lane *lane = op->recv.lane;
    if (!must_ask && !lane->is_diverted && PyDict_Size(port->queues) == 0)
        return 1;
    PyObject *address = PyTuple_Pack(3, port->group, op->recv.peer, op->tag_object);
    int answer = address ? PyDict_Contains(port->queues, address) : -1;
    if (answer >= 0 && (answer || must_ask || lane->is_diverted)) {
        answer = ask(port->may_receive, address, NULL);
        if (answer > 0) /* another thread may have run since */
            answer = works(lane) && !lane->is_diverted && !PyDict_Contains(port->queues, address);
    } else if (!answer)
        answer = 1;
    Py_XDECREF(address);
    return answer;
}

static int prepare_recv(struct operation *op, PyObject *source, PyObject *out)
{
    struct half *recv = &op->recv;
    recv->state = LEFT;
    if ((op->has_out = out != Py_None)) {
        int is_array = take_array(out, true, &recv->array);
        if (is_array <= 0)
            return is_array;
        recv->object = Py_NewRef(out);
    }
    Lane *lane = find_lane(op->port, recv, source);
    if (!lane || lane->has_waiter || (lane->keeps_until && lane->keeps_until > now_ns() / 1e9))
        return 0;
    recv->lane = (Lane *)Py_NewRef((PyObject *)lane);
    lane->has_waiter = true;
    recv->state = LOOKING;
    int must_ask = lane->consumed >= op->port->report_bytes ? 1 : loop_is_running();
    return must_ask > 0 ? is_next(op, true) : must_ask < 0 ? -1 : 1;
}

static bool matches(struct operation *op, const struct header *header)
{
    return header->tag == op->tag && !memcmp(header->group, op->port->id, GROUP_ID_BYTES);
}

static bool fits(struct operation *op, const struct header *header)
{
    struct array *array = &op->recv.array;
    if (!op->recv.object || array->dtype != header->dtype || array->ndim != header->ndim)
        return false;
    for (int axis = 0; axis < array->ndim; axis++)
        if (array->shape[axis] != header->shape[axis])
            return false;
    return op->has_out || array->is_tensor == (header->kind == TENSOR);
}

/* Python finds the words for a message that cannot be made into an object. */
static int leave_unless_interrupted(void)
{
    if (!PyErr_ExceptionMatches(PyExc_MemoryError) && !PyErr_ExceptionMatches(PyExc_ImportError))
        return -1;
    PyErr_Clear();
    return 0;
}

static int allocate(struct operation *op, const struct header *header)
{
    struct half *recv = &op->recv;
    if (op->has_out || header->nbytes > op->port->max_bytes)
        return 0;
    release_array(&recv->array);
    Py_CLEAR(recv->object);
    recv->array = (struct array){.dtype = header->dtype, .ndim = header->ndim, .is_tensor = header->kind == TENSOR};
    memcpy(recv->array.shape, header->shape, sizeof header->shape);
    return (recv->object = new_array(&recv->array)) ? 1 : leave_unless_interrupted();
}

/* Finds the oldest message for the receive: at `*link` in the stash, or else next in the lane. Sets `op->awaited`. */
static int find(struct operation *op, struct header *header, const char **payload, struct stashed ***link)
{
    Lane *lane = op->recv.lane;
    int passed = 0;
    op->awaited = NEXT_RECORD;
    for (*link = &lane->stash; **link; *link = &(**link)->next) {
        if (matches(op, &(**link)->header)) {
            *header = (**link)->header;
            *payload = (**link)->payload;
            return 1;
        }
        if (++passed == MAX_PASSED)
            return 0;
    }
    *link = NULL;
    for (; passed < MAX_PASSED; passed++) {
        op->awaited = next_record(lane, header, payload);
        if (op->awaited == NEXT_AGAIN)
            continue;
        if (op->awaited != NEXT_RECORD || matches(op, header))
            return 1;
        if (!stash_record(lane, header, *payload))
            break;
    }
    return 0;
}

static PyObject *copy_payload(const char *payload, int64_t nbytes)
{
    return PyBytes_FromStringAndSize(payload, nbytes);
}

/* Takes the receive's message, or accepts its offer, if it is there. */
static int look(struct operation *op)
{
    struct half *recv = &op->recv;
    Lane *lane = recv->lane;
    struct header header;
    const char *payload;
    struct stashed **link;
    for (;;) { /* making an array lets other threads run, so after that it starts again */
        op->kicks = lane->kicks;
        int answer = is_next(op, false);
        if (answer <= 0 || !works(lane) || is_closed(op->port))
            return answer < 0 ? -1 : 0;
        if (op->has_rung)
            lane_clear_bell(lane, lane->data_fd);
        op->has_rung = false;
        if (!find(op, &header, &payload, &link))
            return 0;
        op->known_head = lane->known_head;
        if (op->awaited != NEXT_RECORD)
            return 1;
        if (is_pickled(&header) ? !op->has_out : fits(op, &header))
            break;
        if ((answer = is_pickled(&header) ? 0 : allocate(op, &header)) <= 0)
            return answer;
    }
    op->kind = header.kind;
    if (header.form != EAGER) {
        accept_offer(lane, &header, recv->array.data);
        lane->is_reading = true;
        recv->state = MOVING;
        return 1;
    }
    if (op->send.state != DONE) {
        recv->state = FOUND;
        return 1;
    }
    if (is_pickled(&header)) {
        if (recv->object) /* dropping the array that was made for a withdrawn offer could run Python code */
            return 0;
        if (!(recv->object = (header.kind == PICKLE ? load_plain : copy_payload)(payload, header.nbytes)))
            return PyErr_Clear(), 0;
    } else if (header.nbytes)
        copy_bytes(recv->array.data, payload, header.nbytes);
    if (link)
        unstash(lane, link);
    else
        pass_record(lane, &header);
    lane->consumed += header.nbytes + LANE_MESSAGE_COST;
    recv->state = DONE;
    return 1;
}

/* Returns whether it made progress. It needs no GIL. */
static bool step_recv(struct operation *op)
{
    struct half *recv = &op->recv;
    Lane *lane = recv->lane;
    if (lane->kicks != op->kicks)
        op->needs_gil = true;
    if (recv->state == LOOKING) {
        op->needs_gil |= op->awaited == NEXT_NOTHING && lane_has_news(lane, op->known_head);
        return false;
    }
    if (op->awaited == NEXT_NOTHING && !lane_has_news(lane, lane->known_head))
        return false;
    enum pulled pulled = pull_offer(lane);
    op->awaited = pulled == PULLED_NOTHING ? NEXT_NOTHING : NEXT_RECORD;
    if (pulled == PULLED_ALL || pulled == PULLED_IN_VAIN) {
        recv->state = pulled == PULLED_ALL ? DONE : LOOKING;
        op->needs_gil |= pulled == PULLED_IN_VAIN;
    }
    return pulled != PULLED_NOTHING;
}

/* Waiting */

static bool is_going(const struct operation *op)
{
    if (op->send.state == LEFT || op->recv.state == LEFT)
        return false;
    if ((is_active(&op->send) && !works(op->send.lane)) || (is_active(&op->recv) && !works(op->recv.lane)))
        return false;
    return is_active(&op->send) || is_active(&op->recv);
}

/* A `condition`: whether the operation has made progress, or needs the GIL. */
static bool step(void *argument)
{
    struct operation *op = argument;
    bool has_moved = is_active(&op->send) && step_send(op);
    has_moved |= is_active(&op->recv) && step_recv(op);
    op->needs_gil |= !is_going(op);
    return has_moved || op->needs_gil;
}

/* Returns false if a signal or the time has ended the sleep. */
static bool sleep_until(struct operation *op, int64_t end)
{
    Lane *out = is_active(&op->send) ? op->send.lane : NULL, *in = is_active(&op->recv) ? op->recv.lane : NULL;
    enum { DATA_IN, KICK, VERDICT, DATA_OUT, COUNT };
    struct pollfd fds[COUNT] = {{-1, POLLIN, 0}, {-1, POLLIN, 0}, {-1, POLLIN, 0}, {-1, POLLOUT, 0}};
    if (in) {
        in->waiter_sleeps = true;
        fds[KICK].fd = in->kick_fd;
        fds[DATA_IN].fd = op->awaited == NEXT_EPOCH ? -1 : in->data_fd;
        if (in->in)
            lane_arm(&in->in->reader_sleeps);
    }
    if (out && out->out) {
        fds[VERDICT].fd = out->verdict_fd;
        lane_arm(&out->out->writer_sleeps);
    } else if (out) {
        struct writer *writer = &out->writer;
        fds[VERDICT].fd = op->send.state == MOVING && op->header.form != EAGER ? out->verdict_fd : -1;
        fds[DATA_OUT].fd = writer->is_open && !writer->lacks_only_mark ? out->data_fd : -1;
    }
    bool is_awake = step(op);
    int64_t ns = end - now_ns();
    if (!is_awake && ns > 0)
        is_awake = ppoll(fds, COUNT, &(struct timespec){0, ns}, NULL) > 0;
    if (in)
        in->waiter_sleeps = false;
    if (fds[KICK].revents)
        eventfd_read(in->kick_fd, &(eventfd_t){0});
    if (fds[VERDICT].revents)
        lane_clear_bell(out, out->verdict_fd);
    /* Unless this thread is the lane's reader, the bell may have rung for the I/O thread. */
    if (fds[DATA_IN].revents && op->recv.state == MOVING)
        lane_clear_bell(in, in->data_fd);
    else if (fds[DATA_IN].revents)
        op->has_rung = op->needs_gil = true;
    return is_awake;
}

/* Works and waits without the GIL, until that is needed or the time `end` has come. Returns false after a signal. */
static bool work_until(struct operation *op, int64_t end)
{
    bool has_signal = false;
    Py_BEGIN_ALLOW_THREADS
    op->needs_gil = false;
    while (!op->needs_gil) {
        if (!poll_until(step, op, op->port->may_spin, SPIN_NS)) {
            has_signal = !sleep_until(op, end) && now_ns() < end;
            if (has_signal || now_ns() >= end)
                break;
        } else if (!op->needs_gil && (op->moved_at = now_ns()) >= end)
            break;
    }
    Py_END_ALLOW_THREADS
    return !has_signal;
}

/* Signal handlers may wait for anything, so the I/O thread may take the lane from a reader that they hold up. */
static int run_signal_handlers(struct operation *op)
{
    Lane *lane = op->recv.state == MOVING ? op->recv.lane : NULL;
    if (lane)
        lane->paused_at = now_ns();
    int answer = PyErr_CheckSignals() < 0 ? -1 : 1;
    if (answer > 0 && lane)
        answer = is_next(op, false);
    if (lane) {
        lane->paused_at = 0;
        op->kicks = lane->kicks;
        if (!lane->is_reading)
            op->recv.state = LEFT;
    }
    return answer;
}

/* Goes on until both halves are done, or one has made no progress for too long. */
static int drive(struct operation *op)
{
    struct half *send = &op->send, *recv = &op->recv;
    for (;;) {
        if (recv->state == FOUND && send->state == DONE)
            recv->state = LOOKING;
        int answer = recv->state == LOOKING ? look(op) : 1;
        if (answer <= 0 || !is_going(op))
            return answer;
        int64_t now = now_ns();
        if (!op->began_at)
            op->began_at = op->moved_at = now;
        /* The more has been done, the more a new start would cost. */
        int64_t end = op->moved_at + PATIENCE_NS + (op->moved_at - op->began_at);
        bool has_deadline = op->seconds < INFINITY && (recv->state != MOVING || is_active(send));
        if (has_deadline && op->seconds * 1e9 < end - op->began_at)
            end = op->began_at + (int64_t)(op->seconds * 1e9);
        if (now >= end)
            return 0;
        bool is_calm = work_until(op, end < now + PATIENCE_NS ? end : now + PATIENCE_NS);
        if (recv->lane && recv->lane->is_reading && recv->state != MOVING) {
            recv->lane->is_reading = false;
            if (recv->state == DONE && send->state != DONE)
                recv->lane->keeps_until = now_ns() / 1e9 + KEEP_SECONDS;
        }
        if (!is_calm && op->moved_at == op->began_at)
            return 0;
        bool is_due = !is_calm || !op->needs_gil || recv->state == MOVING;
        if (is_due && is_going(op) && (answer = run_signal_handlers(op)) <= 0)
            return answer;
    }
}

static int nudge(struct operation *op) { return ask(op->port->nudge, op->send.peer, NULL) < 0 ? -1 : 1; }

static int send_eager(struct operation *op)
{
    struct half *send = &op->send;
    Lane *lane = send->lane;
    while (is_active(send) && step_send(op))
        ;
    if (is_active(send) && !lane->is_stalled) {
        enum state receiving = op->recv.state;
        op->recv.state = DONE; /* `out` may be what is being sent */
        int answer = 1;
        if (work_until(op, now_ns() + ROOM_NS) && is_going(op) && (answer = nudge(op)) > 0 && works(lane))
            work_until(op, now_ns() + MADE_ROOM_NS);
        op->recv.state = receiving;
        if (answer < 0)
            return -1;
    }
    if (!(lane->is_stalled = send->state != DONE))
        lane->credit -= op->header.nbytes + LANE_MESSAGE_COST;
    return send->state == DONE;
}

/* Over TCP, only the receiver can end an offer whose last byte has left. Its I/O thread does that when asked. */
static int end_send(struct operation *op, bool may_wait)
{
    struct half *send = &op->send;
    if (!is_active(send))
        return 1;
    if (send->state == LOOKING || send->lane->forks != fork_count || withdraw_record(send->lane))
        return send->state = LEFT, 1;
    if (send->lane->out)
        return send->state = DONE, 1;
    int answer = may_wait ? nudge(op) : 0;
    enum state receiving = op->recv.state;
    op->recv.state = DONE;
    while (answer > 0 && is_going(op)) {
        work_until(op, now_ns() + PATIENCE_NS);
        answer = run_signal_handlers(op);
    }
    op->recv.state = receiving;
    return answer;
}

/* lane_messages.py lists the items of an `Unfinished`. */
static PyObject *unfinished(struct operation *op, PyObject *received)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *is_sent = op->send.lane && op->send.state == DONE ? Py_True : Py_False;
    PyObject *result = PyObject_CallFunction(op->port->unfinished, "((OOiOO))", is_sent, received, (int)op->kind,
                                             op->pickled ? op->pickled : Py_None, error ? error : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static void release(struct half *half)
{
    release_array(&half->array);
    Py_XDECREF(half->object);
    Py_XDECREF((PyObject *)half->lane);
}

static PyObject *run(struct operation *op, int answer)
{
    struct half *send = &op->send, *recv = &op->recv;
    if (answer > 0 && send->lane && op->header.form == EAGER)
        answer = send_eager(op);
    if (answer > 0)
        answer = drive(op);
    if (recv->state == MOVING && recv->lane->forks == fork_count) {
        decline_offer(recv->lane);
        recv->lane->is_reading = false;
    }
    if (end_send(op, answer >= 0) < 0)
        answer = -1;
    if (send->lane) {
        send->lane->is_writing = false;
        if (send->state == DONE && op->header.form == DIRECT)
            send->lane->direct_sent += op->header.nbytes;
    }
    PyObject *received = recv->lane && recv->state == DONE ? recv->object : Py_None, *result = NULL;
    bool is_done = answer >= 0 && (send->lane || recv->lane) && send->state == DONE && recv->state == DONE;
    if (is_done && op->kind != OBJECT)
        result = Py_NewRef(received);
    else if (answer >= 0 || received != Py_None)
        result = unfinished(op, received);
    if (recv->lane) {
        recv->lane->has_waiter = false;
        if (is_done)
            recv->lane->keeps_until = 0;
    }
    release(send);
    release(recv);
    Py_XDECREF(op->pickled);
    return result;
}

/* The Python type. _c.pyi describes it. */

static PyObject *port_send(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 4)
        return PyErr_BadArgument(), NULL;
    struct operation op;
    return run(&op, begin(&op, self, args[2], args[3]) ? prepare_send(&op, args[0], args[1]) : 0);
}

static bool overlap(const struct array *a, const struct array *b)
{
    return (uintptr_t)a->data < (uintptr_t)b->data + b->nbytes && (uintptr_t)b->data < (uintptr_t)a->data + a->nbytes;
}

static PyObject *port_subscript(PyObject *self, PyObject *key)
{
    enum { SOURCE, TAG, OUT, TIMEOUT, X, TO, COUNT };
    Py_ssize_t count = PyTuple_CheckExact(key) ? Py_SIZE(key) : 0;
    if (count != X && count != COUNT)
        return PyErr_BadArgument(), NULL;
    PyObject *args[COUNT];
    for (int i = 0; i < count; i++)
        args[i] = PyTuple_GetItem(key, i);
    struct operation op;
    int answer = begin(&op, self, args[TAG], args[TIMEOUT]) ? prepare_recv(&op, args[SOURCE], args[OUT]) : 0;
    /* Even after a 0, since that is how the lane to `to` gets made. */
    if (count == COUNT && answer >= 0 && op.recv.peer) {
        int can_send = prepare_send(&op, args[X], args[TO]);
        answer = can_send < answer ? can_send : answer;
        if (answer > 0 && op.header.form != EAGER && op.has_out && overlap(&op.send.array, &op.recv.array))
            answer = 0;
    }
    return run(&op, answer);
}

static PyObject *port_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Port fields, *port;
    if (!PyArg_ParseTuple(args, "SO!O!O!O!OOOOOLLp", &fields.group, &PyDict_Type, &fields.ranks, &PyDict_Type,
                          &fields.lanes, &PyDict_Type, &fields.queues, &PySet_Type, &fields.closed, &fields.may_send,
                          &fields.may_receive, &fields.nudge, &fields.pickle, &fields.unfinished, &fields.max_bytes,
                          &fields.report_bytes, &fields.may_spin))
        return NULL;
    if (PyBytes_Size(fields.group) != GROUP_ID_BYTES)
        return PyErr_BadArgument(), NULL;
    if (!(port = (Port *)PyType_GenericAlloc(type, 0)))
        return NULL;
    memcpy(fields.id, PyBytes_AsString(fields.group), GROUP_ID_BYTES);
    fields.ob_base = port->ob_base;
    fields.forks = fork_count;
    *port = fields;
#define HOLD(field) Py_INCREF(port->field);
    EACH_OBJECT(HOLD)
    return (PyObject *)port;
}

static int port_traverse(PyObject *self, visitproc visit, void *arg)
{
#define VISIT(field) Py_VISIT(((Port *)self)->field);
    EACH_OBJECT(VISIT)
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void port_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
#define DROP(field) Py_DECREF(((Port *)self)->field);
    EACH_OBJECT(DROP)
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

int add_lane_port(PyObject *module)
{
    static PyMethodDef methods[] = {{"send", (PyCFunction)(void (*)(void))port_send, METH_FASTCALL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, port_new},    {Py_tp_dealloc, port_dealloc},     {Py_tp_traverse, port_traverse},
        {Py_tp_methods, methods}, {Py_mp_subscript, port_subscript}, {0},
    };
    static PyType_Spec spec = {
        "rpcdist._speedups._c.Port", sizeof(Port), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots,
    };
    PyObject *type = PyType_FromSpec(&spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}
