import contextlib
import socket

import pytest

from rpcdist import RendezvousError
from rpcdist._transport.connect.listener import Listener


def test_a_port_range_gives_its_first_free_port_and_is_named_when_full():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with contextlib.closing(Listener(ports=range(port, min(port + 50, 65536)))) as listener:
            assert port < listener.bind("127.0.0.1", shared_memory=False).port < port + 50
        with pytest.raises(RendezvousError, match=f"No port from {port} to {port} .*RPCDIST_PORT_RANGE"):
            Listener(ports=range(port, port + 1)).bind("127.0.0.1", shared_memory=False)
