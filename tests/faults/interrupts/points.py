"""Sends a real SIGINT at each point of a function where CPython looks for signals.

CPython looks when a function starts or resumes, after a call, and at a backward jump. A trace
function makes the signal arrive just before one of those instructions, and stops tracing. The
interpreter then runs the handler itself, so the exception appears only where a real one can.
"""

import ctypes
import dis
import functools
import os
import signal
import sys

_TRACED = ("arena_", "contextlib", __package__)
_CHECKING = {
    code
    for name, code in dis.opmap.items()
    if name.startswith(("CALL", "PRECALL", "JUMP_BACKWARD", "POP_JUMP_BACKWARD", "JUMP_ABSOLUTE"))
}


class _Signal:
    # Reading an attribute is not a call, so the handler does not run in the trace function.
    send = property(functools.partial(ctypes.PyDLL(None)["raise"], signal.SIGINT))
    _as_parameter_ = None


def _traced(frame):
    return frame and frame.f_globals.get("__name__", "").startswith(_TRACED)


def _trace(work, visit):
    """Run ``work``, and send the signal at the first point for which ``visit`` is true."""
    sender = _Signal()

    def on_event(frame, event, _):
        if event == "call":
            if not (_traced(frame) or _traced(frame.f_back)):
                return None
            frame.f_trace_lines, frame.f_trace_opcodes = False, bool(_traced(frame))
        elif event != "opcode" or frame.f_code.co_code[frame.f_lasti] not in _CHECKING:
            return on_event
        code = frame.f_code
        if visit((os.path.basename(code.co_filename), code.co_name, frame.f_lineno, frame.f_lasti)):
            sys.settrace(None)
            sender.send  # noqa: B018
        return on_event

    sys.settrace(on_event)
    try:
        work()
    finally:
        sys.settrace(None)


def points_of(work):
    """Return the distinct points that ``work`` passes, in its own code and the product's."""
    found = {}
    _trace(work, found.setdefault)
    return list(found)


def interrupt_at(point, work):
    """Run ``work``. Return whether it reached the point, and what it raised."""
    reached = []

    def visit(here):
        if here == point:
            reached.append(here)
        return here == point

    try:
        _trace(work, visit)
    except BaseException as error:
        error.__traceback__ = None  # the work's variables are dropped, as after a handler
        return bool(reached), error
    return bool(reached), None
