"""The limit on open files."""

import logging
import resource

_WANTED = 65536


def allow_many_descriptors() -> None:
    """Raise the soft limit: each peer and each blocked call takes a socket, and 1,024 only protects select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            logging.getLogger("rpcdist").debug("The limit on open files stays at %d", soft)
