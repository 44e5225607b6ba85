/* The board carries rounds through memory that all the members of a communicator on one host have mapped.

   Each member has two slots, which it fills in turn, and publishes by writing the round's number. A round is done when
   all have published it. No closing round is needed: a member reads round n before it publishes round n + 1, and nobody
   writes round n + 2 into the same slot before seeing that. A member that dies half-way has published nothing. */
#include "engine.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096

/* Large arrays start near the start of a page, and a copy is slow if both its ends have about the same offset. */
#define FIRST_SLOT (PAGE / 2)

struct slot {
    _Atomic uint64_t round;
    char header[];
};

struct board {
    char *memory; /* begins with the bell */
    int64_t nbytes, slot_bytes, data_offset;
    struct copy_costs costs;
    uint64_t round;
    int arrived; /* the members before this one are known to have published the round */
};

static int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

static struct bell *bell_of(const struct board *board) { return (struct bell *)board->memory; }

static struct slot *slot_of(const struct board *board, int member)
{
    return (struct slot *)(board->memory + FIRST_SLOT + (2 * member + (int64_t)(board->round % 2)) * board->slot_bytes);
}

static char *place_of(const struct link *link, int from, int to)
{
    const struct board *board = link->state;
    int index = link->round.is_shared ? 0 : to > from ? to - 1 : to;
    return (char *)slot_of(board, from) + board->data_offset + index * link->split_bytes;
}

/* Counts matter only where the input is split. */
static size_t header_bytes(const struct link *link) { return HEADER_BYTES(link->round.is_shared ? 0 : link->size); }

static bool all_arrived(struct link *link)
{
    struct board *board = link->state;
    while (board->arrived < link->size
           && atomic_load_explicit(&slot_of(board, board->arrived)->round, memory_order_acquire) == board->round)
        board->arrived++;
    return board->arrived == link->size;
}

static void post(struct link *link)
{
    struct board *board = link->state;
    const struct round *round = &link->round;
    board->round++;
    board->arrived = 0;
    for (int to = 0; to < link->size; to++) {
        if (to == link->me || !round->to[to].nbytes)
            continue;
        copy_to_other_core(&board->costs, place_of(link, link->me, to), round->to[to].data, round->to[to].nbytes);
        if (round->is_shared)
            break;
    }
    struct slot *slot = slot_of(board, link->me);
    if (round->header)
        memcpy(slot->header, round->header, header_bytes(link));
    if (link->is_aborted) /* the user may have changed the input during the copy */
        return;
    atomic_store_explicit(&slot->round, board->round, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst); /* so the last member to arrive sees that it is */
    if (all_arrived(link))
        ring_bell(bell_of(board));
}

static enum progress advance(struct link *link)
{
    if (!all_arrived(link))
        return PENDING;
    struct round *round = &link->round;
    for (int from = 0; from < link->size; from++) {
        struct part *part = &round->from[from];
        if (from == link->me)
            continue;
        if (round->header) {
            memcpy(&link->headers[from], slot_of(link->state, from)->header, header_bytes(link));
            *part = (struct part){NULL, part_capacity(link, round->is_shared)};
        }
        if (part->data)
            copy_part(link, *part, place_of(link, from, link->me));
        else
            part->data = place_of(link, from, link->me);
    }
    return DONE;
}

static bool may_wake(void *link) { return all_arrived(link) || ((struct link *)link)->is_aborted; }

static void sleep_on_board(struct link *link, int64_t ns) { sleep_on_bell(bell_of(link->state), may_wake, link, ns); }

static void wake(struct link *link) { ring_bell(bell_of(link->state)); }

static void close_board(struct link *link, bool is_forked)
{
    struct board *board = link->state;
    if (!is_forked)
        munmap(board->memory, board->nbytes);
    free(board);
}

static const struct medium medium = {post, advance, sleep_on_board, wake, close_board};

int open_board(struct link *link, int descriptor, bool is_first)
{
    struct board board = {.data_offset = round_up(sizeof(struct slot) + HEADER_BYTES(link->size), CACHE_LINE)};
    int64_t data_bytes = Py_MAX(link->shared_bytes, (link->size - 1) * link->split_bytes);
    board.slot_bytes = round_up(board.data_offset + data_bytes, PAGE);
    board.nbytes = PAGE + 2 * link->size * board.slot_bytes;
    if (is_first && (ftruncate(descriptor, board.nbytes) || fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)))
        return -1;
    /* Touching a mapping past the end of its file would raise SIGBUS. */
    struct stat status;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || fstat(descriptor, &status))
        return -1;
    if (!(seals & F_SEAL_SHRINK) || status.st_size != board.nbytes) {
        errno = EINVAL;
        return -1;
    }
    board.memory = mmap(NULL, board.nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (board.memory == MAP_FAILED)
        return -1;
    if (madvise(board.memory, board.nbytes, MADV_DONTFORK) || !(link->state = malloc(sizeof board))) {
        munmap(board.memory, board.nbytes);
        return -1;
    }
    *(struct board *)link->state = board;
    link->medium = &medium;
    return 0;
}
