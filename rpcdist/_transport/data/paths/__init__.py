"""Copy paths: the ways in which a data channel's chunks reach the peer. `base.py` has their interface."""

from rpcdist._transport.data.paths import cma, plain, shm, splice

# A chunk batch takes the first path that accepts it. The last accepts everything.
PATHS = (cma.CmaPath, shm.ShmPath, splice.SplicePath, plain.PlainPath)
