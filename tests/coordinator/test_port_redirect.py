import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcdist._base.config import Address
from rpcdist._coordinator.protocol import port_redirect


@pytest.mark.parametrize("bound", ["127.0.0.2", "0.0.0.0", *["::"] * socket.has_dualstack_ipv6()])
@pytest.mark.parametrize(("token", "port"), [(b"token", 4321), (b"wrong", None)])
def test_only_a_holder_of_the_token_is_answered(monkeypatch, bound, token, port):
    if port:
        monkeypatch.setattr(port_redirect, "_ANSWER_SECONDS", 30)
    redirect = port_redirect.PortRedirect(Address(bound, 0), Address("", 4321), b"token")
    with redirect.sock, ThreadPoolExecutor(1) as pool:
        first = Address("127.0.0.2", redirect.sock.getsockname()[1])
        asking = pool.submit(port_redirect.ask_where, first, token, as_newcomer=False)
        assert select.select([redirect.sock], [], [], 30)[0]
        redirect.answer()
        assert asking.result() == (port and Address("127.0.0.2", port))
