"""One grpcio channel: starting calls on it, cancelling abandoned ones, and noticing silence."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import grpc

from fastnn_client._codecs.tensors import Buffer
from fastnn_client._errors import TransportError
from fastnn_client._transports.grpc_calls import GRACE_SECONDS, Call, CallFailed
from fastnn_client._transports.grpc_monitor import in_background, monitor

Body = list[Buffer]  # a message's parts
HeaderList = tuple[tuple[str, str], ...]

_READY = grpc.ChannelConnectivity.READY.value[0]
_LINGER_SECONDS = 0.05

_SILENT_SECONDS = 1.0  # before a connection that owes an answer is probed
_SECONDS_BETWEEN_PROBES = 5.0
_PROBE_SECONDS = 2.0
_SECONDS_TO_CONFIRM = 0.5
_SLOWEST_BYTES_PER_SECOND = 100_000  # a probe waits behind the requests that are being sent
_FEWEST_STREAMS = 100  # with more calls than this, a proxy may be making the probe wait its turn


class Count:
    value = 0


class Connection:
    def __init__(
        self,
        connect: Callable[[str], Any],
        probe_path: str,
        connects: Count,
        replaced: "Connection | None",
    ) -> None:
        self.calls: set[Call] = set()
        self.used_at = monotonic()
        self.ending = ""  # why it takes no more calls
        self._connect, self._probe_path, self._connects = connect, probe_path, connects
        self._probe_seconds: float = replaced._probe_seconds if replaced else _PROBE_SECONDS
        monitor.wait_out_fork()
        self._channel, self._witness = connect(name := secrets.token_hex(8)), connect(name)
        self._count_reconnect()
        self._methods: dict[str, Any] = {}
        self._headers: HeaderList = ()
        self._probe_at: float | None = None
        self._probing = False
        self._close_at: float | None = None
        self._futures: set[Call] = set()  # the calls that keep grpcio's thread running
        self._next_call: SimpleQueue[None] | None = None
        monitor.watch(self)

    def call_here(self, path: str, body: Body, headers: HeaderList, seconds: float) -> bytes:
        """The cheapest unary call: on this thread, and ended early only by `close`."""
        call = self._begin(0, headers)
        try:
            # A deadline is a cancel too, so it gets the same grace.
            answer: bytes = self._unary(path)(b"".join(body), seconds + GRACE_SECONDS, headers)
        except (grpc.RpcError, ValueError) as error:
            raise self._failure(error) from None
        finally:
            self.calls.discard(call)
        self._succeeded()
        return answer

    def start_unary(self, path: str, body: Body, headers: HeaderList) -> Call:
        """A call that grpcio's own thread completes."""
        message = b"".join(body)
        call = self._begin(len(message), headers)
        try:
            call.rpc = rpc = self._unary(path).future(message, None, headers)
        except ValueError as error:  # closed meanwhile
            self._finish(call, self._failure(error))
        except RuntimeError as error:  # grpcio got no thread, and will never finish this call
            self.close(str(error), may_be_locked=True)
        else:
            self._futures.add(call)
            rpc.add_done_callback(partial(self._complete_unary, call, threading.get_ident()))
            if next_call := self._next_call:
                next_call.put(None)
        return call

    def start_reading(self, path: str, body: Body, headers: HeaderList, unary: bool) -> Call:
        """A call that a thread of its own sends and reads."""
        call = self._begin(sum(map(len, body)), headers)
        try:
            in_background(self._read, call, path, body, headers, unary)
        except RuntimeError as error:
            self._finish(call, self._failure(error))
        return call

    def abandon(self, call: Call, grace: float = GRACE_SECONDS) -> None:
        if call in self.calls and self in monitor.connections:
            call.abandon(self.ending or "the request was cancelled", grace)
            monitor.wake()

    def close(self, reason: str, *, may_be_locked: bool = False) -> None:
        """Fail the open calls now, and close the channel once they have had their grace.

        A channel that `may_be_locked` is never closed on the caller's thread.
        """
        if self.ending or self not in monitor.connections:  # a forked child's are not
            return
        self.ending = reason
        if not self.calls and not may_be_locked:
            monitor.connections.discard(self)
            self._close_channels()
            return
        for call in self.calls.copy():
            call.abandon(reason, GRACE_SECONDS)
        self._close_at = max([monotonic() + GRACE_SECONDS, *self._cancel_times()])
        monitor.wake()

    def run_due_work(self, now: float) -> float | None:
        if self.ending:
            if self._close_at is not None and now >= self._close_at:
                monitor.connections.discard(self)
                in_background(self._close_channels)  # which never returns if a lock was left held
            return self._close_at
        for call in self.calls.copy():
            if call.cancel_at is not None and now >= call.cancel_at and (rpc := call.rpc):
                rpc.cancel()
        if self._probe_at is not None and now >= self._probe_at and not self._probing:
            self._probing = True
            in_background(self._probe)
        return min(self._cancel_times(), default=None)

    def _cancel_times(self) -> list[float]:
        return [call.cancel_at for call in self.calls.copy() if call.cancel_at is not None]

    def _close_channels(self) -> None:
        self._channel.close()
        self._witness.close()

    def _count_reconnect(self) -> None:
        """Call it before an answer is passed on, as grpcio reconnects without a word.

        The witness shares the channel's socket and makes no calls. So once that socket has been
        lost, it stays idle until it is asked here to connect.
        """
        try:
            if self._witness._channel.check_connectivity_state(False) != _READY:
                self._connects.value += 1
                self._witness._channel.check_connectivity_state(True)
        except ValueError:  # closed meanwhile
            self._connects.value += 1

    def _unary(self, path: str) -> Any:
        if path not in self._methods:
            self._methods[path] = self._channel.unary_unary(path)
        return self._methods[path]

    def _begin(self, size: int, headers: HeaderList) -> Call:
        monitor.wait_out_fork()
        call = Call(size)
        self.calls.add(call)
        if self.ending:
            self.calls.discard(call)
            raise TransportError(self.ending)
        self._headers, self.used_at = headers, monotonic()
        self._probe_at = self._probe_at or self.used_at + _SILENT_SECONDS
        return call

    def _heard(self, rest: float = _SILENT_SECONDS) -> None:
        self.used_at = monotonic()
        self._probe_at = None
        if self.calls:
            self._probe_at = self.used_at + rest

    def _succeeded(self) -> None:
        self._probe_seconds = _PROBE_SECONDS
        self._count_reconnect()
        self._heard()

    def _failure(self, error: Exception) -> Exception:
        if self.ending or not isinstance(error, grpc.RpcError):
            return TransportError(self.ending or str(error))
        failure = CallFailed(error)
        if failure.code not in ("CANCELLED", "DEADLINE_EXCEEDED"):
            self._count_reconnect()
            self._heard()
        return failure

    def _finish(self, call: Call, last: bytes | Exception | None) -> None:
        self.calls.discard(call)
        call.rpc = None
        if not isinstance(last, Exception):
            self._succeeded()
        call.deliver(last)

    def _complete_unary(self, call: Call, caller: int, rpc: Any) -> None:
        self.calls.discard(call)
        self._futures.discard(call)
        next_call: SimpleQueue[None] | None = None
        if threading.get_ident() != caller:
            self._next_call = next_call = SimpleQueue()
        self._finish(call, rpc.result() if rpc.code() is grpc.StatusCode.OK else self._failure(rpc))
        # grpcio's thread ends with the last open call, and a new one costs as much as a request.
        if next_call and not self._futures:
            with contextlib.suppress(Empty):
                next_call.get(timeout=_LINGER_SECONDS)

    def _read(self, call: Call, path: str, body: Body, headers: HeaderList, unary: bool) -> None:
        last: bytes | Exception | None = None
        try:
            call.rpc = rpc = self._channel.unary_stream(path)(b"".join(body), None, headers)
            if unary:
                last = b"".join(rpc)
            for message in rpc:
                if call.size:  # the first
                    self._count_reconnect()
                call.size, call.is_inside_grpc = 0, False
                self._heard()
                call.deliver_when_there_is_room(message)
                monitor.wait_out_fork()
                call.is_inside_grpc = True
        except Exception as error:
            self.calls.discard(call)
            last = self._failure(error)
            error.__traceback__ = None  # the error is the call itself, so that would be a cycle
        self._finish(call, last)

    def _probe(self) -> None:
        """Drop a connection that stays silent while a new one is answered, as after a NAT's reset.

        HTTP/2 pings cannot do this: Triton hangs up on more than one in five minutes.
        """
        due, calls = self._probe_at, self.calls.copy()
        sending = sum(call.size for call in calls) / _SLOWEST_BYTES_PER_SECOND
        try:
            if len(calls) >= _FEWEST_STREAMS:
                return
            if not self._answers(self._channel, self._probe_seconds + sending):
                with self._connect(secrets.token_hex(8)) as fresh:
                    if not self._answers(fresh, _PROBE_SECONDS, grpc.StatusCode.UNAVAILABLE):
                        return  # the server itself is frozen or away
                if self._probe_at == due and not self._answers(self._channel, _SECONDS_TO_CONFIRM):
                    self._probe_seconds *= 2  # until a call succeeds, in case it was only slow
                    self.close("it fell silent, though the server answers on a new one")
            self._heard(_SECONDS_BETWEEN_PROBES)
        except ValueError:
            pass  # closed meanwhile
        finally:
            self._probing = False

    def _answers(self, channel: Any, seconds: float, *unanswered: Any) -> bool:
        try:
            channel.unary_unary(self._probe_path)(b"", seconds, self._headers)
        except grpc.RpcError as error:
            return error.code() not in (grpc.StatusCode.DEADLINE_EXCEEDED, *unanswered)
        return True
