"""Gives out a job's ranks and names. No socket or clock is touched here."""

import itertools

from rpcdist._base.members import FIRST_CLIENT_RANK
from rpcdist._coordinator.protocol.errors import Refused
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class Seating:
    """Who has which rank, and who has which name now. Belongs to the job's thread."""

    def __init__(self) -> None:
        self.by_rank: dict[int, pb.Member] = {}  # a lost member stays, so that its rank is never used again
        self.by_name: dict[str, pb.Member] = {}
        self.by_id: dict[bytes, pb.Member] = {}
        self._lowest = {False: 0, True: FIRST_CLIENT_RANK}  # for workers and for clients: all ranks below are used

    def seat(self, request: pb.JoinRequest) -> pb.Member:
        """Give the member the rank that it asks for if that is free, and else the lowest. Its name must be free."""
        member = pb.Member()
        member.CopyFrom(request.member)
        if request.any_rank or member.client or member.seat.rank in self.by_rank:
            rank = next(rank for rank in itertools.count(self._lowest[member.client]) if rank not in self.by_rank)
            if rank >= FIRST_CLIENT_RANK and not member.client:
                raise Refused("The job has used up its ranks. Start it again.")
            member.seat.rank = self._lowest[member.client] = rank
        if not member.name:
            usual = f"client{member.seat.rank - FIRST_CLIENT_RANK}" if member.client else f"worker{member.seat.rank}"
            names = itertools.chain([usual], (f"{usual}-{count}" for count in itertools.count(2)))
            member.name = next(name for name in names if name not in self.by_name)
        self.add(member)
        return member

    def add(self, member: pb.Member) -> None:
        self.by_rank[member.seat.rank] = self.by_name[member.name] = self.by_id[member.seat.worker_id] = member

    def free_name(self, member: pb.Member) -> None:
        if self.by_name.get(member.name) is member:
            del self.by_name[member.name]

    def free(self, member: pb.Member) -> None:
        """Forget a member that never was in the running job."""
        self.free_name(member)
        del self.by_rank[member.seat.rank], self.by_id[member.seat.worker_id]
        self._lowest[member.client] = min(self._lowest[member.client], member.seat.rank)
