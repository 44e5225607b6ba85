"""The first field of every frame, and the fields that follow it. A change needs a new PROTOCOL_VERSION.

A *body* is a small payload itself, or the number of an offer that the receiver pulls over a lane.
*Tokens* are those of the references in the body. Plain ints, since an enum is slow to pack and compare.
"""

# On a message link.
CALL = 1  # call id, is a coroutine function, target value id, created value id, body, tokens
REPLY = 2  # call id, exception report or None, body, tokens
CANCEL = 3  # call id, (function name, seconds) after a timeout, the value id if a creating call was never sent
REJECT = 4  # offer number
UPDATE_FORKS = 5  # (value id, token) pairs: GRANT from whoever forwards a reference, DROP from its holder
RECONCILE = 6  # the lost, as (rank, reason) pairs
RECONCILE_REPLY = 7  # the lost; the (value id, token) pairs that the sender holds and the lost minted
PEER_NOTE = 8  # where the new coordinator listens
REVOKE = 9  # team id, the first operation number that cannot finish, reason, whether all members are told
GROUP_FORKS = 10  # team id, operation number, tokens
GROUP_ADDRESS = 11  # team id, what a backend needs to reach the sender in that team
GROUP_MESSAGE = 12  # group id, tag, array description or None, body, tokens
FLUSH = 13  # whether this is the echo, a label; the echo shows that all earlier frames arrived, both ways
RETRACT = 17  # group id, tag, the id of a large message whose `send` gave up

# On a lane. Where the body is None, a layout follows in the frame and the payload's pieces after it.
BLOCKING_CALL = 20  # call id, target value id, body, layout
BLOCKING_REPLY = 21  # exception report or None, body, layout
REDIRECT = 22  # the reply will come on the link; the caller echoes this once it listens there
FETCH = 23  # offer number; the answer is the layout, or None if the offer was withdrawn
