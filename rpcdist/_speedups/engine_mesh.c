/* The mesh carries rounds over a non-blocking socket to each other member.

   An opening is the length of its data, the header, and the data. Any other round is its data alone, since both ends
   know the length; so a member that receives nothing in it does not wait. */
#include "engine.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

/* A part that goes straight to its destination needs no buffer, and longer rounds keep the sockets full. */
#define PLACED_FACTOR 16

struct peer {
    int socket;
    int64_t length; /* of the data in the opening that is being sent */
    struct iovec unsent[3];
    int first_unsent;
    bool has_arrived;
    int64_t received;   /* of a part that has a destination */
    char *buffer;       /* for openings and parts without one */
    int64_t start, end; /* what it holds that no round has taken */
};

struct mesh {
    int64_t prefix_bytes, buffer_bytes;
    struct peer peers[];
};

static enum progress send_rest(struct peer *peer);

static void post(struct link *link)
{
    struct mesh *mesh = link->state;
    const struct round *round = &link->round;
    for (int member = 0; member < link->size; member++) {
        struct peer *peer = &mesh->peers[member];
        if (member == link->me)
            continue;
        peer->length = round->to[member].nbytes;
        peer->unsent[0] = (struct iovec){&peer->length, sizeof peer->length};
        peer->unsent[1] = (struct iovec){(void *)round->header, HEADER_BYTES(link->size)};
        peer->unsent[2] = (struct iovec){round->to[member].data, peer->length};
        peer->first_unsent = round->header ? 0 : peer->length ? 2 : 3;
        send_rest(peer); /* `advance` meets any error again */
        peer->has_arrived = false;
        peer->received = 0;
        memmove(peer->buffer, peer->buffer + peer->start, peer->end - peer->start);
        peer->end -= peer->start;
        peer->start = 0;
    }
}

static enum progress after_error(void) { return errno == EAGAIN || errno == EINTR ? PENDING : FAILED; }

static enum progress send_rest(struct peer *peer)
{
    if (peer->first_unsent == 3)
        return DONE;
    struct msghdr message = {.msg_iov = peer->unsent + peer->first_unsent, .msg_iovlen = 3 - peer->first_unsent};
    ssize_t sent = sendmsg(peer->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0)
        return after_error();
    for (; peer->first_unsent < 3; peer->first_unsent++) {
        struct iovec *piece = &peer->unsent[peer->first_unsent];
        if ((size_t)sent < piece->iov_len) {
            *piece = (struct iovec){(char *)piece->iov_base + sent, piece->iov_len - sent};
            return PENDING;
        }
        sent -= piece->iov_len;
    }
    return DONE;
}

/* Reads until `*filled` reaches `needed`, and no further than `limit`. */
static enum progress fill(const struct peer *peer, char *place, int64_t *filled, int64_t needed, int64_t limit)
{
    if (*filled >= needed)
        return DONE;
    ssize_t count = recv(peer->socket, place + *filled, limit - *filled, MSG_DONTWAIT);
    if (count < 0)
        return after_error();
    errno = 0;
    *filled += count;
    return !count ? FAILED : *filled >= needed ? DONE : PENDING;
}

static enum progress receive_opening(struct link *link, int member)
{
    struct mesh *mesh = link->state;
    struct peer *peer = &mesh->peers[member];
    enum progress progress = fill(peer, peer->buffer, &peer->end, mesh->prefix_bytes, mesh->buffer_bytes);
    if (progress != DONE)
        return progress;
    int64_t length;
    memcpy(&length, peer->buffer, sizeof length);
    if (length < 0 || length > mesh->buffer_bytes - mesh->prefix_bytes) {
        errno = EPROTO;
        return FAILED;
    }
    int64_t whole = mesh->prefix_bytes + length;
    if ((progress = fill(peer, peer->buffer, &peer->end, whole, whole)) == DONE) {
        memcpy(&link->headers[member], peer->buffer + sizeof length, HEADER_BYTES(link->size));
        link->round.from[member] = (struct part){peer->buffer + mesh->prefix_bytes, length};
        peer->start = whole;
    }
    return progress;
}

static enum progress receive_part(struct peer *peer, struct part *part)
{
    if (!part->data) {
        enum progress progress = fill(peer, peer->buffer, &peer->end, part->nbytes, part->nbytes);
        if (progress == DONE) {
            part->data = peer->buffer;
            peer->start = part->nbytes;
        }
        return progress;
    }
    if (!peer->received) {
        peer->start = peer->received = Py_MIN(peer->end, part->nbytes);
        memcpy(part->data, peer->buffer, peer->received);
    }
    return fill(peer, part->data, &peer->received, part->nbytes, part->nbytes);
}

static enum progress receive_rest(struct link *link, int member)
{
    struct peer *peer = &((struct mesh *)link->state)->peers[member];
    if (peer->has_arrived)
        return DONE;
    enum progress progress =
        link->round.header ? receive_opening(link, member) : receive_part(peer, &link->round.from[member]);
    peer->has_arrived = progress == DONE;
    return progress;
}

static enum progress advance(struct link *link)
{
    struct mesh *mesh = link->state;
    enum progress all = DONE;
    for (int is_receiving = 0; is_receiving < 2; is_receiving++)
        for (int distance = 1; distance < link->size; distance++) {
            int member = (link->me + distance) % link->size;
            enum progress progress = is_receiving ? receive_rest(link, member) : send_rest(&mesh->peers[member]);
            if (progress == FAILED) {
                link->failed_peer = member;
                link->failed_errno = errno;
                return FAILED;
            }
            all = Py_MIN(all, progress);
        }
    return all;
}

static void sleep_on_sockets(struct link *link, int64_t ns)
{
    const struct mesh *mesh = link->state;
    struct pollfd awaited[MAX_MEMBERS];
    nfds_t count = 0;
    for (int member = 0; member < link->size; member++) {
        const struct peer *peer = &mesh->peers[member];
        short events = (peer->first_unsent < 3 ? POLLOUT : 0) | (peer->has_arrived ? 0 : POLLIN);
        if (member != link->me && events)
            awaited[count++] = (struct pollfd){.fd = peer->socket, .events = events};
    }
    poll(awaited, count, (int)((ns + 999999) / 1000000));
}

/* Nothing more gets sent, so no peer receives an input that the user has changed since. */
static void wake(struct link *link)
{
    const struct mesh *mesh = link->state;
    for (int member = 0; member < link->size; member++)
        if (member != link->me)
            shutdown(mesh->peers[member].socket, SHUT_RDWR);
}

static void close_mesh(struct link *link, bool Py_UNUSED(is_forked))
{
    struct mesh *mesh = link->state;
    for (int member = 0; member < link->size; member++)
        free(mesh->peers[member].buffer);
    free(mesh);
}

static const struct medium medium = {post, advance, sleep_on_sockets, wake, close_mesh};

int open_mesh(struct link *link, const int *sockets)
{
    struct mesh *mesh = link->state = calloc(1, sizeof *mesh + link->size * sizeof *mesh->peers);
    if (!mesh)
        return -1;
    mesh->prefix_bytes = sizeof(int64_t) + HEADER_BYTES(link->size);
    mesh->buffer_bytes = mesh->prefix_bytes + Py_MAX(link->shared_bytes, link->split_bytes);
    for (int member = 0; member < link->size; member++) {
        mesh->peers[member].socket = sockets[member];
        if (member != link->me && !(mesh->peers[member].buffer = malloc(mesh->buffer_bytes))) {
            close_mesh(link, false);
            return -1;
        }
    }
    link->placed_bytes = PLACED_FACTOR * link->split_bytes;
    link->medium = &medium;
    return 0;
}

bool feed_mesh(struct link *link, int member, const char *data, int64_t nbytes)
{
    if (link->medium != &medium || member < 0 || member >= link->size || member == link->me)
        return false;
    struct mesh *mesh = link->state;
    struct peer *peer = &mesh->peers[member];
    if (nbytes > mesh->buffer_bytes - peer->end)
        return false;
    memcpy(peer->buffer + peer->end, data, nbytes);
    peer->end += nbytes;
    return true;
}
