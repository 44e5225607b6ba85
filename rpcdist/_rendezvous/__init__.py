"""A worker's side of membership: joining a job, hearing who is lost, and agreeing on its end."""

from rpcdist._rendezvous.boards import Board, MpiBoard
from rpcdist._rendezvous.events import SessionEvents
from rpcdist._rendezvous.joining import join
from rpcdist._rendezvous.session import Session
from rpcdist._rendezvous.store_calls import StoreCalls
from rpcdist._rendezvous.torch_stores import TorchBoard
from rpcdist._rendezvous.view import Verdict

__all__ = ["Board", "MpiBoard", "Session", "SessionEvents", "StoreCalls", "TorchBoard", "Verdict", "join"]
