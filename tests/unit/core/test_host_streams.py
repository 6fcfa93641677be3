import contextlib
import itertools
import sys
import threading

from arena_core.devices.host.device import HostDevice


def test_ctrl_c_as_any_call_returns_leaves_the_streams_unlocked():
    device = HostDevice()
    stream = device.new_stream()
    for point in itertools.count():
        countdown = itertools.count(point, -1)

        def interrupt(frame, event, _, countdown=countdown):
            if event in ("call", "c_return") and not next(countdown):
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            device.synchronize([stream.handle])
            sys.setprofile(None)
            break
        other = threading.Thread(target=stream.synchronize, daemon=True)
        other.start()
        other.join(20)
        assert not other.is_alive(), f"locked after an interrupt at point {point}"
    assert point > 5
