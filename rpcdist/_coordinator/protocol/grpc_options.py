"""gRPC settings for both ends."""

from typing import Any

import grpc

from rpcdist._base.config import Tls

_INT_MAX = 2**31 - 1  # gRPC takes C ints, and reads this one as "never"

Options = list[tuple[str, int | str]]


def server_options(peer_timeout: float) -> Options:
    return [
        *_keepalive(peer_timeout),
        ("grpc.so_reuseport", 0),  # else two coordinators share a port silently
        # Workers ping at the pace of their own peer timeout, which may be shorter than ours.
        ("grpc.http2.min_ping_interval_without_data_ms", 1),
        ("grpc.http2.max_ping_strikes", 0),
        # Requests pile up while the embedding worker holds the GIL, and by default are then cancelled.
        ("grpc.server_max_unrequested_time_in_server", 86400),
        ("grpc.server.max_pending_requests", 1 << 17),
        ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
        ("grpc.server_handshake_timeout_ms", 20_000),  # for connections that say nothing
    ]


def client_options(peer_timeout: float) -> Options:
    return [
        *_keepalive(peer_timeout),
        ("grpc.enable_http_proxy", 0),  # http_proxy captures even 127.0.0.1
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),  # else a new channel inherits an old one's back-off
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.max_receive_message_length", 256 << 20),  # a large job's roster passes the default 4 MiB
    ]


def server_credentials(tls: Tls) -> Any:
    identity = tls.key.read_bytes(), tls.cert.read_bytes()
    return grpc.ssl_server_credentials([identity], tls.ca.read_bytes(), require_client_auth=True)


def client_credentials(tls: Tls) -> Any:
    return grpc.ssl_channel_credentials(tls.ca.read_bytes(), tls.key.read_bytes(), tls.cert.read_bytes())


def _keepalive(peer_timeout: float) -> Options:
    # gRPC answers pings without the GIL, so they tell a busy process from a frozen one. In old releases
    # (1.71, but not 1.74) an answer can then take 5 s, which is too slow for a short peer timeout.
    return [
        ("grpc.keepalive_time_ms", _milliseconds(peer_timeout / 10)),
        ("grpc.keepalive_timeout_ms", _milliseconds(peer_timeout)),
        ("grpc.http2.ping_timeout_ms", _milliseconds(peer_timeout)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _milliseconds(seconds: float) -> int:
    return int(min(max(seconds * 1000, 10), _INT_MAX))
