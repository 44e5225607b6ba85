import secrets

from rpcdist._coordinator.v1 import coordinator_pb2 as pb


def joiner(rank, world_size, name=None, backend="native"):
    member = pb.Member(
        seat=pb.Seat(rank=rank, worker_id=secrets.token_bytes(16)),
        name=f"worker{rank}" if name is None else name,
        endpoint=pb.Endpoint(host="127.0.0.1", port=1),
        hostname=f"host{rank}",
        pid=1000 + rank,
        chunk_bytes=1,
    )
    return pb.JoinRequest(member=member, world_size=world_size, backend=backend)
