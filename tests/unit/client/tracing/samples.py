"""Small files in other tools' formats, for the cases that a real program cannot arrange."""

import json
import pickle

MIB = 1 << 20
BASE = 0x7F00_0000_0000
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
RMM_LOG = HEADER + (
    "4101,09:15:02.000100,allocate,0x7f0000000000,1048576,0x0\n"
    "4101,09:15:02.000200,allocate,0x7f0000100000,2048,0x2\n"
    "4102,09:15:02.000300,free,0x7f0000000000,1048576,0x0\n"
    "4102,09:15:02.000400,allocate,0x7f0000000000,1536,0x0\n"
)


def frames(*calls):
    return [{"filename": file, "line": line, "name": name} for file, line, name in calls]


def event(action, offset, size, **more):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, **more}


def snapshot(*device_traces, segments=(), protocol=4, **more):
    content = {"segments": list(segments), "device_traces": list(device_traces), **more}
    return pickle.dumps(content, protocol)


def memory(time, offset, size, total, device=(1, 0), name="[memory]"):
    args = {"Device Type": device[0], "Device Id": device[1], "Addr": BASE + offset, "Bytes": size}
    args |= {"Total Allocated": total, "Total Reserved": 2 * MIB}
    return {"ph": "i", "name": name, "pid": 1, "tid": 1, "ts": time, "args": args}


def call(category, name, time, duration, thread=1):
    where = {"pid": 1, "tid": thread, "ts": time, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **where}


def profile(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events}).encode()


SNAPSHOT = snapshot(
    [
        event("segment_map", 2 * MIB, 4 * MIB, time_us=1),
        event("alloc", 2 * MIB, 3 * MIB, time_us=2, frames=frames(("train.py", 7, "step"))),
        event("free_requested", 1024, 512, time_us=3),
        event("free_requested", 2 * MIB, 3 * MIB, time_us=4),
        event("alloc", 2048, 256, time_us=5, pool_id=(0, 0)),
        event("free_completed", 1024, 512, time_us=6),
        event("free_completed", 2 * MIB, 3 * MIB, time_us=8),
        event("segment_unmap", 4 * MIB, 2 * MIB, time_us=9),
    ],
    segments=[
        {
            "device": 0,
            "address": BASE,
            "total_size": 4 * MIB,
            "blocks": [
                {"size": 1024, "requested_size": 1000, "state": "active_allocated"},
                {"size": 1024, "requested_size": 0, "state": "inactive"},
                {"size": 512, "requested_size": 256, "state": "active_allocated"},
            ],
        }
    ],
    external_annotations=[{"stage": "END", "name": "Optimizer.step#SGD.step", "time_us": 7}],
)
PROFILE = profile(
    memory(30, 0, -1024, 8192),  # a profile is in order only within a thread
    call("python_function", "train.py(7): step", 0, 50),
    call("python_function", "torch/nn/functional.py(1): linear", 1, 40),
    call("cpu_op", "aten::linear", 5, 10),
    call("cpu_op", "aten::empty", 6, 5),
    call("cpu_op", "aten::elsewhere", 4, 10, thread=2),
    memory(10, 4096, 4096, 9216),
    call("user_annotation", "Optimizer.step#SGD.step", 20, 15),
    memory(60, 0, 512, 8704),
)
