"""Trace the user's lines for a short while, to learn which of them allocate memory that stays.

Sampling cannot tell: a line that makes a large temporary looks like one that leaks. The tracer
reads the allocated bytes between lines, and so sees NumPy, torch, PETSc and any other library.
"""

import array
import contextlib
import dis
import functools
import inspect
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from petsctorch.memory import probes
from petsctorch.memory.places import Place, current_phase, is_users, place_of, users_frames
from petsctorch.memory.rises import Origin, Rise, Rises
from petsctorch.memory.variables import local_variables

# Comprehensions belong to the line that holds them.
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<lambda>")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# What Python itself spends on calling a tracer, which no clock within the tracer sees.
_SECONDS_PER_EVENT, _SECONDS_PER_REPEAT = 1.5e-6, 3e-7
# An inner loop's lines are not measured once they have run this often, for next to no bytes.
_RUNS_UNTIL_QUIET, _QUIET_BYTES_PER_RUN, _QUIET_SECONDS = 50, 8, 1e-4


class _Names(NamedTuple):
    bound: list[str]  # The variables that a line assigns or deletes,
    moved: list[str]  # and those that it stores under another name, as in `self.u = new`.


@functools.cache
def _names_by_line(code: CodeType) -> dict[int | None, _Names]:
    names: dict[int | None, _Names] = defaultdict(lambda: _Names([], []))
    stores = set()
    for step in dis.get_instructions(code):
        line, (verb, _, scope) = (
            step.positions and step.positions.lineno,
            step.opname.partition("_"),
        )
        if verb == "STORE":
            stores.add(line)
        if scope.startswith(("FAST", "NAME", "DEREF")) and verb in ("LOAD", "STORE", "DELETE"):
            # From Python 3.13 on, one instruction may name two variables.
            variables = step.argval if isinstance(step.argval, tuple) else [step.argval]
            (names[line].moved if verb == "LOAD" else names[line].bound).extend(variables)
    for line in names.keys() - stores:
        names[line].moved.clear()
    return names


@functools.cache
def _lines_that_resize(code: CodeType) -> set[int]:
    """Return the lines of calls that may be `ndarray.resize`, at which a trace must end.

    Under any tracer Python 3.11 adds a reference to a method's object, and `resize` refuses.
    """
    if sys.version_info >= (3, 12) or "resize" not in code.co_names:
        return set()
    spans = [
        (step, set(range(at.lineno, at.end_lineno + 1)))
        for step in dis.get_instructions(code)
        if (at := step.positions) and at.lineno and at.end_lineno
    ]
    named = {line for step, lines in spans if step.argval == "resize" for line in lines}
    return named.union(*(lines for step, lines in spans if step.opname == "CALL" and lines & named))


def _is_followed(frame: FrameType) -> bool:
    return frame.f_code.co_name not in _INLINE and is_users(frame)


def _may_resize(frame: FrameType) -> bool:
    if "resize" not in frame.f_code.co_names:
        return False
    lines = _lines_that_resize(frame.f_code)
    return frame.f_lineno in lines if _is_followed(frame) else bool(lines)


class _Call:
    """One frame's tracer. It passes events on to the tracer that the frame had."""

    def __init__(self, trace: "KeepingTrace", frame: FrameType, other: Any) -> None:
        self.trace, self.place, self._names = trace, place_of(frame), _names_by_line(frame.f_code)
        self.other: Any = other.other if type(other) is _Call else other
        self.of_line: list[Rise] = []
        self.of_variable: dict[str, list[Rise]] = {}

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        if other := self.other:
            other(frame, event, value)
        if not self.trace.is_running:
            if cast(object, frame.f_trace) is self:
                frame.f_trace = other
        elif event != "exception":
            self.trace.step(self, frame, event, value)
        return frame.f_trace  # A new trace may have begun meanwhile.

    def names(self) -> _Names:
        return self._names[self.place[1]]

    def rises_of(self, variables: list[str]) -> list[Rise]:
        return [rise for name in variables for rise in self.of_variable.get(name, ())]


class KeepingTrace:
    """Runs in the main thread from `start` to `stop`, or until it has cost `budget` seconds."""

    def __init__(self, budget: float) -> None:
        self.is_running = self.is_measuring = False
        self.cost = 0.0
        self._budget = budget
        self._paused_nanoseconds = 0
        self._rises = Rises()
        self._passed_over: CodeType | None = None
        self._calls: list[_Call] = []
        self._released: list[Rise] = []
        self._runs: Counter[Place] = Counter()
        self._net: Counter[Place] = Counter()
        self._quiet: set[Place] = set()
        # An int object would itself be an allocation between two readings.
        self._allocated = array.array("q", [0])

    def start(self, frame: FrameType | None) -> None:
        self._other: Any = sys.gettrace()
        for running in reversed(list(users_frames(frame))):
            if _is_followed(running):
                running.f_trace = call = _Call(self, running, running.f_trace)
                self._calls.append(call)
        self.started = self.stopped = self._stepped = time.monotonic()
        self._phase = current_phase()
        if frame and any(_may_resize(running) for running, _ in traceback.walk_stack(frame)):
            return
        self.is_running = True
        sys.settrace(self._on_call)
        self._allocated[0] = probes.allocated()

    def stop(self) -> None:
        if self.is_running:
            self.is_running, self.stopped = False, self._nanoseconds() / 1e9
            if sys.gettrace() == self._on_call:
                sys.settrace(self._other)

    def _nanoseconds(self) -> int:
        """Read a clock that stands still during pauses."""
        return time.monotonic_ns() - self._paused_nanoseconds

    def kept(self) -> dict[Origin, int]:
        """Return the bytes of the trace's first half that outlived its second."""
        return self._rises.kept(before=(self.started + self.stopped) / 2)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Charge the running line for its bytes so far, and leave the block out."""
        if not self.is_running or self.is_measuring:
            yield
            return
        self.is_measuring, tracer = True, sys.gettrace()
        sys.settrace(None)
        self._charge(probes.allocated() - self._allocated[0])
        start = time.monotonic_ns()
        try:
            yield
        finally:
            self._paused_nanoseconds += time.monotonic_ns() - start
            sys.settrace(tracer if self.is_running else self._other)
            self._allocated[0] = probes.allocated()
            self.is_measuring = False

    def _on_call(self, frame: FrameType, event: str, value: object) -> Any:
        other = self._other(frame, event, value) if self._other else None
        # A generator is called again for each item, so this path must be short.
        if frame.f_code is self._passed_over and self.cost < self._budget:
            self.cost += _SECONDS_PER_REPEAT
            return other
        self._spend(_SECONDS_PER_EVENT)
        if _may_resize(frame):
            self.stop()
        if not self.is_running or not _is_followed(frame):
            self._passed_over = frame.f_code
            return other
        call = _Call(self, frame, other)
        self.step(call, frame, event, value)
        return call

    def _spend(self, seconds: float) -> None:
        self.cost += seconds
        if self.cost > self._budget:
            self.stop()

    def step(self, call: _Call, frame: FrameType, event: str, value: object) -> None:
        """End the line that was running, as a line, a call or a return begins."""
        if _may_resize(frame):
            self.stop()
        begun, place = time.monotonic(), place_of(frame)
        was_quiet = call.place in self._quiet and begun - self._stepped < _QUIET_SECONDS
        if event == "line" and was_quiet and place in self._quiet and not call.of_line:
            call.place, self._phase, self._stepped = place, current_phase(), begun
            self._spend(_SECONDS_PER_EVENT)
            return
        self.is_measuring = True
        try:
            self._charge(probes.allocated() - self._allocated[0])
            self._released.clear()
            if event == "call":
                self._calls.append(call)
            else:
                self._end_line(call, frame, event, value)
            call.place, self._phase = place, current_phase()
            self._allocated[0] = probes.allocated()
        except (MemoryError, RecursionError):  # They would be raised in the user's line.
            self.stop()
        finally:
            self.is_measuring = False
        self._stepped = time.monotonic()
        self._spend(self._stepped - begun + _SECONDS_PER_EVENT)

    def _charge(self, change: int) -> None:
        if not self._calls:
            return
        call = self._calls[-1]
        self._net[call.place] += change
        if change > 0:
            origin = call.place, self._phase
            call.of_line.append(self._rises.add(origin, change, self._nanoseconds()))
        elif change < 0:
            rebound, moved = map(call.rises_of, call.names())
            self._rises.undo(-change, self._released, rebound + call.of_line, moved)

    def _end_line(self, call: _Call, frame: FrameType, event: str, value: object) -> None:
        self._runs[call.place] += 1
        runs, net = self._runs[call.place], self._net[call.place]
        is_quiet = runs > _RUNS_UNTIL_QUIET and abs(net) < _QUIET_BYTES_PER_RUN * runs
        (self._quiet.add if is_quiet else self._quiet.discard)(call.place)
        of_line, call.of_line = [rise for rise in call.of_line if rise.nbytes], []
        for name in call.names().bound:
            # A new value that takes the place of an old one of its size causes no rise.
            if of_line or name not in call.of_variable:
                call.of_variable[name] = of_line
        if call not in self._calls:
            return
        del self._calls[self._calls.index(call) + 1 :]
        if event != "return":
            return
        self._calls.pop()
        flags = frame.f_code.co_flags
        if flags & inspect.CO_OPTIMIZED and not flags & _RESUMABLE:
            of_line += self._sort_out_variables(call, frame, value)
        if self._calls:
            self._calls[-1].of_line += of_line

    def _sort_out_variables(self, call: _Call, frame: FrameType, result: object) -> list[Rise]:
        """Note the rises of variables that end with the call; return those of its result."""
        returned = []
        results = {id(result), *(map(id, result) if type(result) is tuple else ())}
        variables = local_variables(frame)
        for name in variables.keys() & call.of_variable.keys():
            if id(variables[name]) in results:
                returned += call.of_variable[name]
            elif sys.getrefcount(variables[name]) <= 3:  # The frame, the copy and this call.
                self._released += call.of_variable[name]
        return returned
