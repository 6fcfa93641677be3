"""Files that the first release wrote stay readable. Never regenerate them with a later one."""

import shutil
from pathlib import Path

from arena_broker.budget.journal import Journal
from arena_cli.main import main
from arena_client.tracing.reader import read_trace
from tests.support.brokers import Broker, eventually

FILES = Path(__file__).with_name("files")
MIB = 1 << 20


def test_its_trace_is_read_and_reported(tmp_path):
    trace = read_trace(FILES / "trace.csv")
    assert trace.complete and trace.origin == ("python", "host", True, 0)
    assert list(trace.sizes) == [1000, 3 * MIB, 3 * MIB]
    assert (len(trace.step_ends), [each.nbytes // MIB for each in trace.growth]) == (2, [2, 2, 4])
    (finding,) = trace.findings
    assert finding.kind == "use-after-free"
    assert finding.places["used"][0] == ("train.py", 13, "<module>", "hidden.read()")
    assert (
        main(["report", str(FILES / "trace.csv"), "-o", str(page := tmp_path / "page.html")]) == 0
    )
    assert "hidden.read()" in page.read_text()


def test_a_broker_counts_its_holdings_for_as_long_as_their_lock_is_held():
    with Broker() as broker:
        broker.kill()
        held = broker.socket.with_name("broker.sock.held")
        shutil.copy(FILES / "holdings.json", held / "key.json")
        with Journal(held, "key").lock():
            broker.start()
            (client,) = broker.status().clients
            assert (client.state, client.held_bytes) == ("absent", 8 * MIB)
            assert broker.status().reserved_bytes == 8 * MIB + 65536
        eventually(lambda: not broker.status().reserved_bytes)
