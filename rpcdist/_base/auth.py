"""MACs, which show that a peer holds the job's token without revealing it."""

import hmac

from rpcdist._base.version import COORDINATOR_PROTOCOL_VERSION

TOKEN_ADVICE = (
    "Every worker and the coordinator need the same token. Hosts that share no home directory do not share "
    "the default token file: set RPCDIST_TOKEN or RPCDIST_TOKEN_FILE to the same secret on all of them."
)


def auth_mac(token: bytes, *facts: bytes) -> bytes:
    """Return an HMAC of the facts. Daemons of every release check these bytes, so the format must not change."""
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    message = b"".join(len(fact).to_bytes(8, "little") + fact for fact in facts)
    return hmac.digest(token, b"rpcdist/%d/" % COORDINATOR_PROTOCOL_VERSION + message, "sha256")
