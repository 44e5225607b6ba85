"""The coordinator: the gRPC service that forms jobs, decides who is lost, and ends them; and its client."""

import os

# gRPC reads these as it is imported, and every import of it in rpcdist passes through here first.
# Its fork handlers crash children that are forked beside a running server.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# By default it also writes to stderr whenever a peer drops a connection with an error code.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
