"""Chooses how a rank's tensors are copied: directly by the daemon, or through a staging buffer."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Literal, get_args

from kvloft import _arguments, _cuda
from kvloft._attachment import Attachment, Registration, locked_by_deadline
from kvloft._connection import Connection
from kvloft._errors import Cancelled, Error, InvalidArgument, PermissionDenied, Unavailable
from kvloft._layout import Layout, concatenated_layout, layout_message
from kvloft._namespace import Namespace
from kvloft._staging import Staging
from kvloft._tensors import TensorView, view_of
from kvloft.v1 import kvloft_pb2 as pb

CopyPath = Literal["auto", "direct", "staged"]


class Route:
    """Any thread may call it. With "auto", it tries the direct path again after each restart."""

    def __init__(
        self,
        namespace: Namespace,
        tensors: Sequence[object],
        layouts: Sequence[Layout] | None,
        copy_path: CopyPath,
    ) -> None:
        _arguments.choice("copy_path", copy_path, get_args(CopyPath))
        self.namespace = namespace
        self._tensors = list(tensors)
        self._views = [view_of(tensor, f"tensor {index}") for index, tensor in enumerate(tensors)]
        self.layouts = _layout_messages(namespace, self._views, layouts)
        self.closed = False
        self.staging_reason = 'copy_path is "staged"' if copy_path == "staged" else ""
        """Why copies are staged. It is empty while the path is direct."""
        self._may_stage = copy_path != "direct"
        self._binding = threading.Lock()
        self._direct: Registration | None = None
        self._staging: Staging | None = None
        try:
            if copy_path != "staged":
                self._direct = _direct(namespace, self._tensors, self._views, self.layouts)
        except Error as error:
            if not self._may_stage:
                raise
            self.staging_reason = str(error)

    @property
    def copy_path(self) -> str:
        if self._direct is None or self.staging_reason:
            return "staged"
        return (self._direct.regions[0].WhichOneof("kind") or "").replace("_", "-")

    def memory_id(self, attachment: Attachment) -> int | None:
        """The id under which this attachment has mapped the tensors themselves, or None."""
        return attachment.memories.get(self._direct) if self._direct else None

    def staging(self, attachment: Attachment) -> Staging | None:
        """Returns the staging buffer if it is registered with this attachment."""
        staging = self._staging
        return staging if staging and staging.registration in attachment.memories else None

    def bind(self, attachment: Attachment, deadline: float) -> None:
        """Registers the tensors, or else a staging buffer, with this attachment."""
        with locked_by_deadline(self._binding, attachment.address, deadline):
            tensors = self._tensors
            if self.closed:
                raise InvalidArgument("the buffer is closed")
            if self.staging(attachment) or self._bind_direct(attachment, deadline):
                return
            try:
                staging = self._staging or Staging(
                    self.namespace, tensors, self._views, self.layouts
                )
            except InvalidArgument as error:
                raise InvalidArgument(f"{self.staging_reason}; {error}") from None
            self._staging = staging
            staging.registration.staging_reason = self.staging_reason
            attachment.register(staging.registration, deadline)
        if self.closed:
            attachment.unregister(staging.registration)

    def _bind_direct(self, attachment: Attachment, deadline: float) -> bool:
        if self._direct is None:
            return False
        try:
            attachment.register(self._direct, deadline)
        except Error as error:
            if not self._may_stage or isinstance(error, Unavailable | PermissionDenied | Cancelled):
                raise
            self.staging_reason = str(error)
            return False
        self.staging_reason = ""
        return True

    def drop_direct_registration(self, attachment: Attachment) -> None:
        """Call it after a failed copy, so that the next transfer registers the tensors again.

        If the daemon has lost their GPU, it refuses them then, and copies become staged.
        """
        if self._may_stage and self._direct is not None:
            attachment.unregister(self._direct)

    def close(self, connection: Connection, wait: bool) -> None:
        self.closed = True
        staging, self._staging, self._tensors = self._staging, None, []
        if staging is not None:
            staging.close(connection.timeout_s if wait else 0)
            _unregister(connection, staging.registration, connection.cleanup_wait_s if wait else 0)
        if self._direct is not None:
            # GPU memory is worth the wait: the engine may be about to give it to another process.
            wait_s = connection.timeout_s if self._views[0].on_gpu else connection.cleanup_wait_s
            _unregister(connection, self._direct, wait_s if wait else 0)


def _unregister(connection: Connection, registration: Registration, wait_s: float) -> None:
    registration.closed = True
    if attachment := connection.current():
        attachment.unregister(registration, wait_s)
    registration.owners = []


def _layout_messages(
    namespace: Namespace, views: Sequence[TensorView], layouts: Sequence[Layout] | None
) -> list[pb.Layout]:
    if len({view.on_gpu for view in views}) != 1:
        raise InvalidArgument("register takes one or more tensors, all on a GPU or all on the host")
    if layouts is None and len(namespace.groups) == 1:
        layouts = [concatenated_layout(views, namespace.groups[0].chunk_bytes)]
    if layouts is None or len(layouts) != len(namespace.groups):
        raise InvalidArgument(f"pass one layout for each of the {len(namespace.groups)} groups")
    return [layout_message(layout) for layout in layouts]


def _direct(
    namespace: Namespace,
    tensors: Sequence[object],
    views: Sequence[TensorView],
    layouts: list[pb.Layout],
) -> Registration:
    registration = Registration(namespace, [], layouts, fds=[], owners=list(tensors))
    if views[0].on_gpu:
        spans = [(view.address, view.span_bytes) for view in views]
        registration.regions, registration.allocations = _cuda.describe(spans)
    else:
        registration.regions = [_host_region(*each, registration) for each in enumerate(views)]
    return registration


def _host_region(index: int, view: TensorView, registration: Registration) -> pb.Region:
    shared = view.shared_memory()
    if shared is None:
        raise InvalidArgument(
            f"tensor {index} is in private host memory, which the daemon cannot map; "
            "build it on a kvloft.SharedMemory"
        )
    if shared.fd not in registration.fds:
        registration.fds.append(shared.fd)
        registration.owners.append(shared)
    return pb.Region(
        host=pb.Region.Host(descriptor_index=registration.fds.index(shared.fd)),
        offset_bytes=view.address - shared._address,
        size_bytes=view.span_bytes,
    )
