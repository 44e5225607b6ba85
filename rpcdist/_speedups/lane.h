/* A lane carries the messages of two workers past their I/O threads. docs/wire-format.md describes its bytes.
 *
 * lane.c moves bytes, lane_records.c cuts them into records, and lane_port.c has a group's send and recv.
 *
 * The GIL is a lane's lock. A thread may go on without it as the lane's writer while `is_writing`, and as its reader
 * while `is_reading`. What both kinds of thread touch is atomic.
 */
#ifndef RPCDIST_LANE_H
#define RPCDIST_LANE_H

#define PY_SSIZE_T_CLEAN /* for "y#" in Py_BuildValue */
#include "speedups.h"

#include <poll.h>
#include <sys/uio.h>

#define MILLISECOND 1000000
#define LANE_BYTES (256 << 10)       /* of a ring, and of a socket's read buffer */
#define LANE_EAGER_BYTES (64 << 10)  /* EAGER_BYTES in payload.py */
#define LANE_MESSAGE_COST 1024       /* MESSAGE_BYTES in sender.py */
#define GROUP_ID_BYTES 16

/* An operation that makes no progress for this long is left to Python, which knows timeouts, losses and deadlocks. */
#define PATIENCE_NS (50 * MILLISECOND)

/* Loading a PICKLE runs no Python code. An OBJECT is any other small one, as an eager payload in msgpack. */
enum kind { PICKLE, NDARRAY, TENSOR, OBJECT };

/* All but EAGER are *offers*: large messages, which count only once their verdict is TAKEN. */
enum form {
    EAGER,
    STREAMED,
    CONFIRMED, /* streamed over TCP, but its last byte waits for ALL_READ, so the sender can withdraw until then */
    DIRECT,    /* the receiver reads it out of the sender's process */
};

enum verdict { OPEN, ALL_READ, TAKEN, DECLINED };

struct header {
    uint8_t form, kind, dtype, ndim;
    uint32_t unused;
    uint64_t epoch; /* it comes after the control frame of this epoch */
    char group[GROUP_ID_BYTES];
    int64_t tag, nbytes;
    int64_t shape[MAX_DIMS];
    uint64_t number;                     /* of an offer */
    uint64_t address, cookie_at, cookie; /* of a DIRECT one */
};

static inline bool is_pickled(const struct header *header) { return header->kind == PICKLE || header->kind == OBJECT; }

/* The state of one direction, in shared memory. Its fields are far apart, since CPUs fetch lines in pairs. */
struct ring {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t head; /* how many bytes have been written */
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t tail; /* and read */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t reader_sleeps;
    _Atomic uint32_t writer_sleeps, refuses_direct;
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t verdict; /* 4 times the latest offer's number, plus an enum verdict */
    _Atomic uint64_t direct_reads;                     /* shows the sender that its receiver is at work */
};

/* An eager message that was read to get at those behind it. */
struct stashed {
    struct stashed *next;
    struct header header;
    char payload[];
};

/* The record that is being written. */
struct writer {
    struct header header;
    const char *source; /* NULL once it is withdrawn: then its chunk is filled up, and marked as void */
    int64_t done;       /* the payload in earlier chunks */
    int64_t at;         /* the bytes of this chunk that have left, with its header and trailer */
    bool is_open, holds_mark, lacks_only_mark;
};

/* The offer that is being read. */
struct reader {
    struct header header;
    char *target; /* NULL once it is declined: then its bytes are skipped */
    int64_t done, at;
    bool is_open, has_said_all_read;
};

typedef struct {
    PyObject_HEAD
    int data_fd, verdict_fd, kick_fd;
    unsigned forks;
    char *memory;
    struct ring *in, *out; /* NULL over TCP */
    char *in_bytes, *out_bytes;
    int peer_pid; /* 0 if this worker may not read its memory */
    int64_t max_bytes; /* of a message to the peer */
    _Atomic bool is_broken;

    /* Writing */
    bool is_writing, is_stalled;
    _Atomic uint64_t head;
    _Atomic uint64_t whole; /* where the last whole record ends */
    uint64_t known_tail, offers, cookie;
    uint64_t epoch;
    int64_t credit;
    struct writer writer;
    struct copy_costs copy_costs;
    uint64_t verdict_word; /* over TCP, as far as it has arrived */
    size_t verdict_bytes;

    /* Reading */
    bool has_waiter, is_reading;
    char is_diverted;
    _Atomic uint64_t tail;
    uint64_t known_head;
    uint64_t base; /* over TCP, the position of the read buffer's first byte */
    uint64_t seen_epoch;
    int64_t consumed; /* the cost of the messages that were received here, until Python takes it over */
    int64_t paused_at; /* since when a signal handler may be running on top of the reader, or 0 */
    double keeps_until; /* the time up to which a sendrecv may yet give its message back */
    struct reader reader;
    struct stashed *stash, **stash_end;
    _Atomic unsigned kicks;
    _Atomic bool waiter_sleeps;
    _Atomic uint64_t direct_sent, direct_received; /* bytes */
} Lane;

extern PyTypeObject *lane_type;

/* lane.c: none of this waits. */

/* Writes as much of the parts as fits, less their first `skip` bytes, and returns how much that was. */
int64_t lane_write(Lane *lane, struct iovec *parts, int count, int64_t skip);

/* Returns the next `nbytes`, or NULL if they have not all come. They are valid until the next read or peek. */
const char *lane_peek(Lane *lane, int64_t nbytes);
void lane_consume(Lane *lane, int64_t nbytes);

/* Reads up to `nbytes` into `target`, or drops them if that is NULL. Returns how many. */
int64_t lane_read(Lane *lane, char *target, int64_t nbytes);

/* Whether bytes may have come since `known_head` was `known`. */
bool lane_has_news(Lane *lane, uint64_t known);

/* The receiver's word on an offer. False if its sender has withdrawn it. */
bool lane_answer(Lane *lane, uint64_t number, enum verdict verdict);

/* The latest word on this end's latest offer. */
enum verdict lane_verdict(Lane *lane);

/* On one host the sockets are doorbells. Arm one, look again, and then sleep on it; clear it when it has rung. */
void lane_arm(_Atomic uint32_t *sleeps);
void lane_clear_bell(Lane *lane, int fd);

/* lane_records.c */

/* Starts a record from `writer.header`. No other may be open. */
void begin_record(Lane *lane, const char *source);

/* Writes some of the open record, and returns whether it did. */
bool push_record(Lane *lane);

/* Gives up the record, unless the receiver may have it or get it. Returns whether it did. */
bool withdraw_record(Lane *lane);

enum next { NEXT_RECORD, NEXT_NOTHING, NEXT_EPOCH, NEXT_AGAIN };

/* Finds the next record, and an eager one's payload. Then call pass_record, stash_record or accept_offer.
   NEXT_EPOCH means that a control frame comes first, and NEXT_AGAIN that it has only skipped bytes. */
enum next next_record(Lane *lane, struct header *header, const char **payload);
void pass_record(Lane *lane, const struct header *header);

/* Keeps an eager message for later, or declines an offer. False if there is no memory. */
bool stash_record(Lane *lane, const struct header *header, const char *payload);
void unstash(Lane *lane, struct stashed **link);

void accept_offer(Lane *lane, const struct header *header, char *target);
void decline_offer(Lane *lane);

enum pulled { PULLED_NOTHING, PULLED_SOME, PULLED_ALL, PULLED_IN_VAIN };

/* Reads some of the open offer. */
enum pulled pull_offer(Lane *lane);

PyObject *lane_collect(PyObject *self, PyObject *position);
PyObject *lane_take_stash(PyObject *self, PyObject *unused);

#endif
