"""A worker's side of membership: joining a job, hearing who is lost, and agreeing on its end."""

from rpcdist._rendezvous.boards import MpiBoard
from rpcdist._rendezvous.events import SessionEvents
from rpcdist._rendezvous.joining import join
from rpcdist._rendezvous.session import Session
from rpcdist._rendezvous.view import Verdict

__all__ = ["MpiBoard", "Session", "SessionEvents", "Verdict", "join"]
