"""Chooses how a rank's tensors are copied: directly by the daemon, or through a staging buffer."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal, get_args

from kvloft import _arguments, _cuda
from kvloft._attachment import Attachment, Registration, locked_by_deadline
from kvloft._connection import Connection
from kvloft._errors import Cancelled, Error, InvalidArgument, PermissionDenied, Unavailable
from kvloft._layout import Layout, concatenated_layout, layout_message
from kvloft._namespace import Namespace
from kvloft._staging import Staging
from kvloft._staging_layout import rows_of
from kvloft._tensors import TensorView, view_of
from kvloft.v1 import kvloft_pb2 as pb

CopyPath = Literal["auto", "direct", "staged"]

# Staging costs the engine kernels and memory, so it must be this many times as quick to be chosen.
_CLEAR_MARGIN = 1.5


class Route:
    """Any thread may call it.

    With "auto", copies are staged if the daemon refuses the tensors, if a direct copy fails, or if
    staging is measured to be quicker. Each restart of the daemon begins with the direct path again.
    """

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
        self.can_turn_to_staging = self._may_stage and all(
            view.on_gpu and hasattr(tensor, "data_ptr")
            for tensor, view in zip(tensors, self._views, strict=True)
        )
        """Whether these are torch's GPU tensors, for which staging can replace direct copies."""
        self._direct_failed_on: Attachment | None = None
        self._trial: threading.Thread | None = None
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
        if self._direct_failed_on is attachment:
            self.staging_reason = "a direct copy failed; `kvloft status` has the cause"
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
        """Call it after a failed copy. Later ones are staged if they can be.

        Otherwise the next transfer registers the tensors again, and learns the reason if the daemon
        has lost their GPU.
        """
        if self.can_turn_to_staging:
            self._direct_failed_on = attachment
        if self._may_stage and self._direct is not None:
            attachment.unregister(self._direct)

    def compare_with_staging(self, attachment: Attachment, timeout_s: float) -> None:
        """Call it at each direct transfer. It never blocks.

        If the daemon has found the pieces slow to copy, the first call starts a thread that times
        staging. That waits for a transfer, because allocating on a GPU while the engine starts
        would break a graph capture.
        """
        direct = self._direct
        if not (self.can_turn_to_staging and direct and direct.slow_copy_bytes_per_second):
            return
        if not self._binding.acquire(blocking=False):
            return
        try:
            speed, direct.slow_copy_bytes_per_second = direct.slow_copy_bytes_per_second, 0
            if speed and not self.closed:
                trial = threading.Thread(
                    target=self._stage_if_quicker,
                    args=(attachment, self._tensors, speed, timeout_s),
                    name="kvloft-staging-trial",
                    daemon=True,
                )
                trial.start()
                self._trial = trial
        except RuntimeError as error:
            logging.getLogger("kvloft").info("cannot time staged copies: %s", error)
        finally:
            self._binding.release()

    def _stage_if_quicker(
        self, attachment: Attachment, tensors: Sequence[Any], direct_speed: float, timeout_s: float
    ) -> None:
        """Whatever fails here, such as a lack of GPU memory, leaves the direct path as it was."""
        try:
            from kvloft._staging_trial import staged_bytes_per_second

            groups = [rows_of(layout, self._views, "a layout") for layout in self.layouts]
            speed = staged_bytes_per_second(tensors[0].device, groups)
            measured = (
                f"small pieces were timed at {speed / 1e9:.1f} GB/s staged and "
                f"{direct_speed / 1e9:.1f} GB/s direct"
            )
            logging.getLogger("kvloft").info(measured)
            if speed <= _CLEAR_MARGIN * direct_speed:
                return
            staging = self._staging
            if staging is None:
                staging = Staging(self.namespace, tensors, self._views, self.layouts)
                staging.allocate()
            with self._binding:
                if self.closed or self.staging(attachment):
                    return
                staging = self._staging = self._staging or staging
                staging.registration.staging_reason = measured
                # The tensors stay registered, since direct transfers may be under way.
                attachment.register(staging.registration, time.monotonic() + timeout_s)
                self.staging_reason = measured
            if self.closed:
                self._staging = None
                attachment.unregister(staging.registration)
        except Exception as error:
            logging.getLogger("kvloft").info("cannot try staged copies: %s", error)

    def close(self, connection: Connection, wait: bool) -> None:
        self.closed = True
        if wait and self._trial is not None:
            self._trial.join(connection.timeout_s)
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
