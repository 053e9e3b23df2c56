"""What nodes say to each other, and the gRPC server and channel that carry it under mutual TLS."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Generic, TypeVar

import grpc
import msgspec

from ssdcache._peers.keys import Key
from ssdcache._peers.roster import PROTOCOL, Card
from ssdcache._transfer.wire import Answer, Terms, Want, encode

MOST_WANTS = 64  #: in a call
LONGEST_CALL = 1 << 20  #: bytes. gRPC refuses a longer one by its header
MOST_BYTES_IN_A_RESPONSE = 32 << 20
_LONGEST_RESPONSE = 2 * MOST_BYTES_IN_A_RESPONSE
_SERVICE = f"ssdcache.Node{PROTOCOL}"
_MOST_THREADS = 1024
_TIME_TO_BEGIN = 0.3  # seconds for a few microseconds of work, on a node whose cores are all busy
# A peer that is late, or has failed at one call, is still there.
_STILL_THERE = {
    *(grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED),
    *(grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL),
}

Call = TypeVar("Call")
Response = TypeVar("Response")


class Wanted(msgspec.Struct, array_like=True, gc=False):
    want: Want
    origin: tuple[int, int]  #: see `origins.SourceId`
    is_yours: bool  #: the callee is its owner, and is to fetch it if need be


class Fetch(msgspec.Struct, array_like=True):
    machine: str
    ages: Terms  #: how long ago its times were, since clocks differ. 0 still sets no bound
    items: Annotated[list[Wanted], msgspec.Meta(max_length=MOST_WANTS)]


class Fetched(msgspec.Struct, array_like=True):
    answers: list[Answer]
    at_source: float = 0.0  #: the seconds that the callee spent waiting for the source


class Rpc(Generic[Call, Response]):
    def __init__(self, name: str, call: Any, response: Any) -> None:
        self.path = f"/{_SERVICE}/{name}"
        self.name = name
        self.decode_call = msgspec.msgpack.Decoder(call).decode
        self.decode_response = msgspec.msgpack.Decoder(response).decode


#: Does this node's job still read? Any answer shows that the node is there.
IS_BUSY: Rpc[bool, bool] = Rpc("IsBusy", bool, bool)
#: Given the checksum of the digest that the caller has: the node's digest, or b"" if it is that.
DIGEST: Rpc[int, bytes] = Rpc("Digest", int, bytes)
FETCH: Rpc[Fetch, Fetched] = Rpc("Fetch", Fetch, Fetched)
#: Slots to set in the job's filter of written files, each in four bytes, the lowest first.
MARK: Rpc[bytes, bool] = Rpc("Mark", bytes, bool)


class _Trust:
    """gRPC asks this under a lock, but uses the answer after it, and frees one that is replaced.

    So a new answer is given only when needed, and once earlier connections have had time to begin.
    """

    def __init__(self, key: Key, trusted: Callable[[], list[bytes]]) -> None:
        self._key, self._trusted = key, trusted
        self._given: set[bytes] = set()
        self._asked_at = 0.0

    def configuration(self) -> grpc.ServerCertificateConfiguration:
        key, self._given = self._key, set(self._trusted())
        roots = b"".join([key.certificate, *self._given])
        return grpc.ssl_server_certificate_configuration([(key.private, key.certificate)], roots)

    def if_changed(self) -> Any:
        new = None
        if self._given != set(self._trusted()):
            time.sleep(max(0, self._asked_at + _TIME_TO_BEGIN - time.monotonic()))
            new = self.configuration()
        self._asked_at = time.monotonic()
        return new


def listen(
    host: str,
    key: Key,
    trusted: Callable[[], list[bytes]],
    handlers: Mapping[Rpc[Any, Any], Callable[[Any], Any]],
) -> tuple[grpc.Server, str]:
    """Start a server on a free port, and return it with its address.

    `trusted` is asked at each new connection for the certificates that may call.
    """

    def handler(rpc: Rpc[Any, Any], answer: Callable[[Any], Any]) -> Any:
        return grpc.unary_unary_rpc_method_handler(
            lambda call, _: answer(call), rpc.decode_call, encode
        )

    methods = {rpc.name: handler(rpc, answer) for rpc, answer in handlers.items()}
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LONGEST_CALL)]
    service = grpc.method_handlers_generic_handler(_SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(_MOST_THREADS), [service], options=options)
    trust = _Trust(key, trusted)
    credentials = grpc.dynamic_ssl_server_credentials(trust.configuration(), trust.if_changed, True)
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_secure_port(f"{host}:0", credentials)
    except RuntimeError:
        raise OSError(f"it cannot listen on {host}") from None
    server.start()
    return server, f"{host}:{port}"


class CallError(Exception):
    def __init__(self, is_gone: bool) -> None:
        self.is_gone = is_gone  #: the peer cannot be reached, or refuses us


class Connection:
    """To one peer. Closing it ends the calls that are open."""

    def __init__(self, card: Card, key: Key) -> None:
        options = {
            "grpc.ssl_target_name_override": card.name,
            "grpc.enable_http_proxy": 0,
            "grpc.enable_retries": 0,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.max_receive_message_length": _LONGEST_RESPONSE,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1000,
        }
        scheme = "ipv6" if card.address.startswith("[") else "ipv4"  # so no name is looked up
        credentials = grpc.ssl_channel_credentials(card.certificate, key.private, key.certificate)
        self._channel = grpc.secure_channel(
            f"{scheme}:{card.address}", credentials, list(options.items())
        )
        self.close = self._channel.close

    def call(self, rpc: Rpc[Call, Response], call: Call, timeout: float) -> Response:
        try:
            stub = self._channel.unary_unary(rpc.path, encode, rpc.decode_response)
            response: Response = stub(call, timeout=timeout)
        except grpc.RpcError as error:
            raise CallError(error.code() not in _STILL_THERE) from None
        except ValueError:  # it has been closed
            raise CallError(True) from None
        return response
