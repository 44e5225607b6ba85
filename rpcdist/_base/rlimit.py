"""The limit on open files."""

import logging
import resource

_WANTED = 65536


def allow_many_descriptors() -> None:
    """Each member and each blocked call has a socket, and the usual soft limit of 1,024 exists only for select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            logging.getLogger("rpcdist").debug("The limit on open files stays at %d", soft)
