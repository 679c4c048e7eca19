"""The report of an engine's own cache, which the daemon answers with what its chunks are worth."""

from __future__ import annotations

from typing import Any

from kvloft._attachment import Attachment
from kvloft._connection import Connection
from kvloft._namespace import Namespace
from kvloft._pending import Pending
from kvloft.v1 import kvloft_pb2 as pb

MAX_RANKED_KEYS = 4096


class Ranking(Pending[list[float]]):
    """A report under way. Any thread may call it, and nobody need wait for it."""

    def __init__(
        self, connection: Connection, namespace: Namespace, request: pb.ReportEngineCacheRequest
    ) -> None:
        super().__init__(connection, connection.timeout_s)
        self._namespace = namespace
        self._request = request
        self._start()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._expired()

    def wait(self) -> list[float]:
        """What each key's chunk is worth. Only the values of one ranking can be compared."""
        self._wait_for_end()
        return self._result()

    def _prepare(self, attachment: Attachment) -> None:
        attachment.open(self._namespace, self._deadline)

    def _send(self, attachment: Attachment) -> Any:
        namespace_id = attachment.namespaces.get(self._namespace)
        if namespace_id is None:
            return None
        self._request.attachment, self._request.namespace_id = attachment.id, namespace_id
        return attachment.channel.start("ReportEngineCache", self._request, self._deadline)

    def _receive(self, attachment: Attachment, response: Any) -> None:
        self._end(list(response.worth))
