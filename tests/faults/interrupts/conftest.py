import contextlib

import pytest

from tests.support.brokers import Broker
from tests.support.processes import Job


@pytest.fixture(scope="package")
def host():
    """A host broker that tests may stop for a while, and must leave running."""
    with Broker("--capacity=512MiB", "--trim-wait=0") as broker:
        yield broker


@pytest.fixture
def job(host):
    """Its ``interrupted(work, after)`` sends SIGINT, and says how long Ctrl-C took to arrive."""
    with contextlib.closing(Job(host)) as started:
        started.run("""
            signal.signal(signal.SIGINT, signal.default_int_handler)

            def interrupted(work, after=0.2):
                main, sent = threading.get_ident(), []

                def send():
                    sent.append(time.monotonic())
                    signal.pthread_kill(main, signal.SIGINT)

                threading.Timer(after, send).start()
                try:
                    work()
                    time.sleep(0.01)
                except KeyboardInterrupt as error:
                    assert not isinstance(error.__context__, MemoryError)
                    return time.monotonic() - sent[0]
                raise AssertionError("the work ended with no interrupt")
        """)
        yield started
