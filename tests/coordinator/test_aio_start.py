import sys

from tests.programs import finished

PROGRAM = """
import asyncio, resource, threading
import grpc
from rpcdist._coordinator.server.aio_start import new_server

limits, start = resource.getrlimit(resource.RLIMIT_NOFILE), threading.Thread.start

def starve_and_start(thread):
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    print("starved")
    start(thread)

async def main():
    with grpc.insecure_channel("127.0.0.1:1"):  # gRPC's core runs already, as in a worker
        threading.Thread.start = starve_and_start  # the poller's thread starts just before it needs its socket pair
        server = new_server()
        threading.Thread.start = start
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        server.add_insecure_port("127.0.0.1:0")
        await server.start()
        await server.stop(None)

asyncio.run(main())
"""


def test_a_shortage_that_begins_while_grpc_starts_does_not_crash_the_process():
    assert finished(sys.executable, "-c", PROGRAM).stdout == "starved\n"
