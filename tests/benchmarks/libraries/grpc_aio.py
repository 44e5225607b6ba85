import os
import pickle

import grpc
import uvloop

from tests.benchmarks import timing

ADDRESS = f"127.0.0.1:{os.environ['MASTER_PORT']}"
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]


async def serve():
    async def add(request, context):
        return await timing.add_later(*request)

    method = grpc.unary_unary_rpc_method_handler(add, pickle.loads, pickle.dumps)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bench", {"Add": method})])
    server.add_insecure_port(ADDRESS)
    await server.start()
    await server.wait_for_termination()


async def measure():
    async with grpc.aio.insecure_channel(ADDRESS, OPTIONS) as channel:
        await channel.channel_ready()
        add = channel.unary_unary("/Bench/Add", pickle.dumps, pickle.loads)
        for case in timing.assigned():
            timing.report(case, await timing.time_awaited(case, lambda: add((1, 2)), 3))


if __name__ == "__main__":
    uvloop.run(serve() if timing.rank() else measure())
