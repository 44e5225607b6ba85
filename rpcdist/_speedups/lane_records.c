/* Cuts a lane's bytes into records: a header, and then the payload in chunks.
 *
 * A trailer pads each chunk to whole cache lines, and its last byte, the *mark*, says whether the record counts. So a
 * writer can give up anywhere without waiting: before its next record it fills the chunk up, and marks it as void.
 */
#include "lane.h"

#include <stdlib.h>

#define CHUNK_BYTES (256 << 10)
#define DIRECT_READ_BYTES (4 << 20)
#define COLLECT_BYTES (1 << 20) /* in one turn of the I/O loop */
#define HEADER_BYTES ((int64_t)sizeof(struct header))

_Static_assert(sizeof(struct header) == 2 * CACHE_LINE, "payloads start on a cache line");

static char zeros[CHUNK_BYTES];
static char good_trailer[CACHE_LINE] = {[CACHE_LINE - 1] = 1};

static int64_t payload_bytes(const struct header *header) { return header->form == DIRECT ? 0 : header->nbytes; }

static int64_t chunk_bytes(const struct header *header, int64_t done)
{
    int64_t left = payload_bytes(header) - done;
    return left < CHUNK_BYTES ? left : CHUNK_BYTES;
}

static int64_t trailer_bytes(int64_t chunk) { return CACHE_LINE - chunk % CACHE_LINE; }

/* The size of an eager or DIRECT record. */
static int64_t record_bytes(const struct header *header)
{
    return HEADER_BYTES + payload_bytes(header) + trailer_bytes(payload_bytes(header));
}

/* Writing */

void begin_record(Lane *lane, const char *source)
{
    struct writer *writer = &lane->writer;
    struct header *header = &writer->header;
    if (header->form != EAGER) {
        header->number = ++lane->offers;
        if (lane->out)
            atomic_store(&lane->out->verdict, 4 * header->number + OPEN);
    }
    if (header->form == DIRECT) {
        header->address = (uintptr_t)source;
        header->cookie_at = (uintptr_t)&lane->cookie;
        header->cookie = lane->cookie;
    }
    writer->source = source ? source : zeros;
    writer->done = writer->at = 0;
    writer->is_open = true;
    writer->holds_mark = header->form == CONFIRMED;
}

bool push_record(Lane *lane)
{
    struct writer *writer = &lane->writer;
    int64_t chunk = chunk_bytes(&writer->header, writer->done), trailer = trailer_bytes(chunk);
    int64_t header = writer->done ? 0 : HEADER_BYTES;
    bool is_last = !writer->source || writer->done + chunk == payload_bytes(&writer->header);
    struct iovec parts[] = {
        {&writer->header, header},
        {writer->source ? (char *)writer->source + writer->done : zeros, chunk},
        {writer->source ? good_trailer + CACHE_LINE - trailer : zeros, trailer - (is_last && writer->holds_mark)},
    };
    int64_t written = lane_write(lane, parts, 3, writer->at);
    writer->at += written;
    writer->lacks_only_mark = is_last && writer->holds_mark && writer->at == header + chunk + trailer - 1;
    if (writer->at == header + chunk + trailer) {
        writer->done += chunk;
        writer->at = 0;
        writer->is_open = !is_last;
        if (is_last && writer->source)
            atomic_store_explicit(&lane->whole, lane->head, memory_order_release);
    }
    return written;
}

bool withdraw_record(Lane *lane)
{
    struct writer *writer = &lane->writer;
    bool is_withdrawn = writer->is_open;
    if (lane->out && writer->header.form != EAGER) {
        uint64_t verdict = 4 * lane->offers + OPEN;
        atomic_compare_exchange_strong(&lane->out->verdict, &verdict, 4 * lane->offers + DECLINED);
        is_withdrawn |= verdict != 4 * lane->offers + TAKEN;
    }
    writer->source = NULL;
    writer->holds_mark = false;
    writer->is_open &= writer->done || writer->at;
    return is_withdrawn;
}

/* Reading */

static bool is_valid(Lane *lane, const struct header *header)
{
    if (header->form > DIRECT || header->kind > OBJECT || header->form == (lane->in ? CONFIRMED : DIRECT))
        return false;
    if (header->nbytes < 0 || (header->form == EAGER) != (header->nbytes < LANE_EAGER_BYTES))
        return false;
    if (is_pickled(header))
        return header->form == EAGER && !header->ndim;
    return array_bytes(header->dtype, header->ndim, header->shape) == header->nbytes;
}

enum next next_record(Lane *lane, struct header *header, const char **payload)
{
    if (lane->reader.is_open)
        return pull_offer(lane) == PULLED_NOTHING ? NEXT_NOTHING : NEXT_AGAIN;
    const char *record = lane_peek(lane, HEADER_BYTES);
    if (!record)
        return NEXT_NOTHING;
    memcpy(header, record, sizeof *header);
    atomic_signal_fence(memory_order_seq_cst); /* from here on, the compiler must use the copy */
    if (!is_valid(lane, header)) {
        lane->is_broken = true;
        return NEXT_NOTHING;
    }
    if (header->form == EAGER || header->form == DIRECT) {
        if (!(record = lane_peek(lane, record_bytes(header))))
            return NEXT_NOTHING;
        if (!record[record_bytes(header) - 1]) {
            pass_record(lane, header);
            return NEXT_AGAIN;
        }
    }
    *payload = record + HEADER_BYTES;
    return header->epoch > lane->seen_epoch ? NEXT_EPOCH : NEXT_RECORD;
}

void pass_record(Lane *lane, const struct header *header) { lane_consume(lane, record_bytes(header)); }

bool stash_record(Lane *lane, const struct header *header, const char *payload)
{
    if (header->form != EAGER) {
        accept_offer(lane, header, NULL);
        decline_offer(lane);
        return true;
    }
    struct stashed *stashed = malloc(sizeof *stashed + header->nbytes);
    if (!stashed)
        return false;
    stashed->next = NULL;
    stashed->header = *header;
    memcpy(stashed->payload, payload, header->nbytes);
    *lane->stash_end = stashed;
    lane->stash_end = &stashed->next;
    pass_record(lane, header);
    return true;
}

void unstash(Lane *lane, struct stashed **link)
{
    struct stashed *stashed = *link;
    if (!(*link = stashed->next))
        lane->stash_end = link;
    free(stashed);
}

void accept_offer(Lane *lane, const struct header *header, char *target)
{
    lane->reader = (struct reader){.header = *header, .target = target, .is_open = true};
    lane_consume(lane, header->form == DIRECT ? record_bytes(header) : HEADER_BYTES);
}

void decline_offer(Lane *lane)
{
    struct reader *reader = &lane->reader;
    reader->target = NULL;
    reader->is_open &= reader->header.form != DIRECT;
    lane_answer(lane, reader->header.number, DECLINED);
}

static enum pulled end_offer(Lane *lane, bool is_whole)
{
    struct reader *reader = &lane->reader;
    reader->is_open = false;
    return is_whole && reader->target && lane_answer(lane, reader->header.number, TAKEN) ? PULLED_ALL : PULLED_IN_VAIN;
}

/* The cookie shows that the pid is the sender's: a sandbox may name another process, and a pid may be used again. */
static enum pulled pull_direct(Lane *lane)
{
    struct reader *reader = &lane->reader;
    struct header *header = &reader->header;
    if (atomic_load(&lane->in->verdict) != 4 * header->number + OPEN)
        return end_offer(lane, false);
    uint64_t cookie = ~header->cookie;
    int64_t left = header->nbytes - reader->done, nbytes = left < DIRECT_READ_BYTES ? left : DIRECT_READ_BYTES;
    struct iovec here[] = {{&cookie, sizeof cookie}, {reader->target + reader->done, nbytes}};
    struct iovec there[] = {
        {(void *)(uintptr_t)header->cookie_at, sizeof cookie},
        {(void *)(uintptr_t)(header->address + reader->done), nbytes},
    };
    ssize_t got = lane->peer_pid ? process_vm_readv(lane->peer_pid, here, 2, there, 2, 0) : -1;
    if (cookie != header->cookie || got != (ssize_t)sizeof cookie + nbytes) {
        if (cookie != header->cookie) /* else only this memory cannot be read, as that which a driver maps */
            lane->in->refuses_direct = true;
        decline_offer(lane);
        return PULLED_IN_VAIN;
    }
    lane->in->direct_reads++;
    lane->direct_received += nbytes;
    reader->done += nbytes;
    return reader->done < header->nbytes ? PULLED_SOME : end_offer(lane, true);
}

enum pulled pull_offer(Lane *lane)
{
    struct reader *reader = &lane->reader;
    struct header *header = &reader->header;
    if (header->form == DIRECT)
        return pull_direct(lane);
    int64_t chunk = chunk_bytes(header, reader->done), got = 0;
    bool is_last = reader->done + chunk == header->nbytes;
    if (reader->at < chunk) {
        got = lane_read(lane, reader->target ? reader->target + reader->done + reader->at : NULL, chunk - reader->at);
        reader->at += got;
    }
    if (reader->at == chunk && is_last && header->form == CONFIRMED && reader->target && !reader->has_said_all_read)
        reader->has_said_all_read = lane_answer(lane, header->number, ALL_READ);
    const char *trailer = reader->at == chunk ? lane_peek(lane, trailer_bytes(chunk)) : NULL;
    if (!trailer)
        return got ? PULLED_SOME : PULLED_NOTHING;
    bool is_good = trailer[trailer_bytes(chunk) - 1];
    lane_consume(lane, trailer_bytes(chunk));
    reader->done += chunk;
    reader->at = 0;
    return is_good && !is_last ? PULLED_SOME : end_offer(lane, is_good);
}

/* For the I/O thread. _c.pyi describes these two. */

static const char *collect(Lane *lane, uint64_t position)
{
    if (lane->is_reading && lane->paused_at && now_ns() - lane->paused_at > PATIENCE_NS) {
        decline_offer(lane); /* the signal handler may be waiting for what is behind it */
        lane->is_reading = false;
    }
    if (lane->tail >= position)
        return "idle";
    if (lane->is_reading)
        return "later";
    if (lane->in) {
        lane_clear_bell(lane, lane->data_fd);
        lane_arm(&lane->in->reader_sleeps);
    }
    for (uint64_t start = lane->tail; lane->tail < position;) {
        if (lane->tail - start > COLLECT_BYTES)
            return "more";
        struct header header;
        const char *payload;
        enum next next = next_record(lane, &header, &payload);
        if (next == NEXT_NOTHING)
            return "empty";
        if (next == NEXT_EPOCH)
            break;
        if (next == NEXT_RECORD && !stash_record(lane, &header, payload))
            return "later";
    }
    return "idle";
}

PyObject *lane_collect(PyObject *self, PyObject *position)
{
    uint64_t until = PyLong_AsUnsignedLongLong(position);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(collect((Lane *)self, until));
}

PyObject *lane_take_stash(PyObject *self, PyObject *Py_UNUSED(unused))
{
    Lane *lane = (Lane *)self;
    bool was_enabled = PyGC_Disable(); /* a finalizer could change the stash */
    PyObject *messages = PyList_New(0);
    for (struct stashed *stashed = lane->stash; messages && stashed; stashed = stashed->next) {
        struct header *h = &stashed->header;
        _Static_assert(MAX_DIMS == 6, "the format lists each axis");
        long long shape[MAX_DIMS];
        memcpy(shape, h->shape, sizeof shape);
        PyObject *message = Py_BuildValue("y#Liii(LLLLLL)y#", h->group, (Py_ssize_t)GROUP_ID_BYTES, (long long)h->tag,
                                          h->kind, h->dtype, h->ndim, shape[0], shape[1], shape[2], shape[3], shape[4],
                                          shape[5], stashed->payload, (Py_ssize_t)h->nbytes);
        if (!message || PyList_Append(messages, message) < 0)
            Py_CLEAR(messages);
        Py_XDECREF(message);
    }
    while (messages && lane->stash)
        unstash(lane, &lane->stash);
    if (was_enabled)
        PyGC_Enable();
    return messages;
}
