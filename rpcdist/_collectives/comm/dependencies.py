"""What the collectives get from the rest of the worker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rpcdist._collectives.transports.base import OpenCarrier
from rpcdist._collectives.watchdog.shutdown_probe import AbsenceWatch
from rpcdist._transport.data.large_messages import Parcels
from rpcdist._transport.transport import Transport


class ReferenceCounter(Protocol):
    """Hands remote references from one worker to another."""

    def check(self, holding: Any) -> None: ...

    def export(self, holdings: Sequence[Any], peer: int) -> list[Any]: ...

    def adopt(self, copies: Iterable[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Services:
    transport: Transport
    parcels: Parcels
    references: ReferenceCounter
    absences: AbsenceWatch
    open_carrier: OpenCarrier
