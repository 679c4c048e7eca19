"""Daemons that are each other's peers, and a relay that stands between two of them."""

import concurrent.futures
import functools
import subprocess
import tempfile
from pathlib import Path

import grpc
from daemon import ROOT, free_port, wait_until
from google.protobuf import descriptor_pb2, message_factory

# Long enough for a machine under load, where a test is not about them.
PATIENT = "lookup-timeout=20s,timeout=20s"


def new_address():
    return f"127.0.0.1:{free_port()}"


def tier(*addresses, keys=PATIENT):
    return "--tier", ",".join(["type=peer", *(f"address={each}" for each in addresses), keys])


def wait_for_peers(daemon, up, of=None):
    words = f"({up} of {up if of is None else of} peers answer)"
    wait_until(lambda: words in daemon.tier("peer")["detail"], words, timeout_s=60)


def start_mesh(start_daemon, count, *flags, keys=PATIENT, **options):
    """All have the same list of peers, so each is in its own. Returns when all have met."""
    addresses = [new_address() for _ in range(count)]
    peers = tier(*addresses, keys=keys)
    daemons = [start_daemon("--listen", each, *flags, *peers, **options) for each in addresses]
    for daemon, address in zip(daemons, addresses, strict=True):
        daemon.peer_address = address
        wait_for_peers(daemon, count - 1)
    return daemons


@functools.cache
def message(name):
    """A class of peer.proto, which no client has."""
    with tempfile.NamedTemporaryFile() as out:
        command = ["protoc", f"-I{ROOT / 'proto'}", f"-o{out.name}", "kvloft/v1/peer.proto"]
        subprocess.run(command, check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(out.name).read_bytes())
    return message_factory.GetMessages(files.file)[f"kvloft.v1.{name}"]


class Caller:
    """Makes a peer's calls by hand."""

    def __init__(self, address, token=None):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def call(self, method, **fields):
        """Read gives the list of its messages."""
        make = self.channel.unary_stream if method == "Read" else self.channel.unary_unary
        stub = make(
            f"/kvloft.v1.Peer/{method}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=message(f"{method}Response").FromString,
        )
        answer = stub(message(f"{method}Request")(**fields), timeout=20, metadata=self._metadata)
        return list(answer) if method == "Read" else answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class Relay(Caller):
    """Passes a peer's calls on to a real daemon, and notes the ids of each Find in `questions`.

    `edits` may have, by method, a function that gets the true answer and returns the one to give.
    """

    def __init__(self, address):
        super().__init__(address)
        self.edits = {}
        self.questions = []
        self.reads = 0
        handlers = {method: self._handler(method) for method in ("Greet", "Find", "Read")}
        self._server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(16),
            [grpc.method_handlers_generic_handler("kvloft.v1.Peer", handlers)],
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _handler(self, method):
        def answer(request, _):
            if method == "Find":
                ids = request.chunk_ids
                self.questions.append([ids[at : at + 32] for at in range(0, len(ids), 32)])
            self.reads += method == "Read"
            true = self.call(method, **{field.name: value for field, value in request.ListFields()})
            given = self.edits.get(method, lambda same: same)(true)
            return iter(given) if method == "Read" else given

        kind = "unary_stream" if method == "Read" else "unary_unary"
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            answer, message(f"{method}Request").FromString, lambda each: each.SerializeToString()
        )

    def __exit__(self, *_):
        self._server.stop(0).wait()
        super().__exit__()
