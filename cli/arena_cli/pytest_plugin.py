"""A pytest plugin: an ``arena`` fixture, and ``--arena-debug`` to fail tests that have a finding.

Every pytest run loads this, so it starts nothing until a test asks for the fixture.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from arena_client.arena import Arena
    from arena_core.findings import Finding


class _Watch:
    """Tracks which of a test's findings are allowed, expected or already reported."""

    def __init__(self, arena: Arena, allowed: set[str]) -> None:
        self._arena = arena
        self._allowed = allowed
        self._known: set[object] = set()

    def excuse(self, error: BaseException | None) -> None:
        """Accept the findings of an exception, and of those that led to it."""
        from arena_core.errors import CorruptionError, UseAfterFreeError

        pending, seen = [error], set()
        while pending:
            if (each := pending.pop()) is None or id(each) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, CorruptionError | UseAfterFreeError):
                self._known.update(finding.signature for finding in each.findings)
            members = getattr(each, "exceptions", ())  # of a group
            pending += [each.__cause__, each.__context__]
            pending += members if isinstance(members, tuple) else ()

    def report_new(self) -> str:
        """Check all memory, and report each finding once."""
        from arena_core.errors import ArenaError

        # findings() lists any corruption, and an arena that is closed was checked at its close.
        with contextlib.suppress(ArenaError):
            self._arena.check()
        found: list[Finding] = []
        for finding in self._arena.findings():
            if finding.kind not in self._allowed and finding.signature not in self._known:
                self._known.add(finding.signature)
                found.append(finding)
        return "\n\n".join(map(str, found))


_WATCH = pytest.StashKey[_Watch]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("arena-broker")
    group.addoption(
        "--arena-debug",
        action="store_true",
        help="open arenas in debug mode, and fail a test whose arena fixture has a finding",
    )
    group.addoption(
        "--arena-device",
        default="auto",
        metavar="N|host|auto",
        help="the device of the arena fixture (default: GPU 0 if there is one)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "arena_allow(*kinds): findings of these kinds, such as 'leak', pass this test"
    )
    if config.getoption("--arena-debug"):
        patch = pytest.MonkeyPatch()
        patch.setenv("ARENA_BROKER_DEBUG", "1")  # for arenas that the code under test opens
        config.add_cleanup(patch.undo)


@pytest.fixture(scope="session")
def _arena_broker_address(pytestconfig: pytest.Config) -> Iterator[str]:
    from arena_client.spawning import spawn

    device = pytestconfig.getoption("--arena-device")
    with spawn(device, name="pytest", poison=False, debug=False) as keeper:
        yield keeper.address


@pytest.fixture
def arena(request: pytest.FixtureRequest, _arena_broker_address: str) -> Iterator[Arena]:
    """A fresh arena on a private broker. With --arena-debug, a finding in it fails the test."""
    from arena_client.connecting import connect
    from arena_core.errors import CorruptionError

    allowed = _allowed_kinds(request.node)
    debug = request.config.getoption("--arena-debug") or None
    opened = connect(_arena_broker_address, debug=debug)
    if not opened.debug:
        with opened:
            yield opened
        return

    watch = request.node.stash[_WATCH] = _Watch(opened, allowed)
    with pytest.MonkeyPatch.context() as patch:
        _excuse_expected_errors(watch, patch)
        yield opened
    del request.node.stash[_WATCH]
    with contextlib.suppress(CorruptionError):  # it is among the findings
        opened.close()
    if report := watch.report_new():
        pytest.fail(report, pytrace=False)


def _allowed_kinds(item: pytest.Item) -> set[str]:
    from arena_core.findings import KINDS

    markers = list(item.iter_markers("arena_allow"))
    for marker in markers:
        if not marker.args or any(kind not in KINDS for kind in marker.args):
            problem = f"arena_allow takes some of {', '.join(KINDS)}, not {marker.args}"
            pytest.fail(problem, pytrace=False)
    return {kind for marker in markers for kind in marker.args}


def _excuse_expected_errors(watch: _Watch, patch: pytest.MonkeyPatch) -> None:
    """Tell an error that ``pytest.raises`` caught from one that the program swallowed.

    pytest has no hook for that, but ``raises`` hands each error that it accepts to this method.
    """
    fill = pytest.ExceptionInfo.fill_unfilled

    def fill_and_excuse(self: pytest.ExceptionInfo[Any], exc_info: Any) -> None:
        watch.excuse(exc_info[1])
        fill(self, exc_info)

    patch.setattr(pytest.ExceptionInfo, "fill_unfilled", fill_and_excuse)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Check when the test's body ends, so that a finding fails the test and not its teardown."""
    __tracebackhide__ = True
    try:
        result = yield
    except (Exception, pytest.fail.Exception) as error:
        if watch := item.stash.get(_WATCH, None):
            watch.excuse(error)  # pytest already shows this error
            item.add_report_section("call", "arena findings", watch.report_new())
        raise
    if (watch := item.stash.get(_WATCH, None)) and (report := watch.report_new()):
        pytest.fail(report, pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, object, object]:
    """Under ``run --debug``, check memory after each test, so that a finding names it."""
    __tracebackhide__ = True
    try:
        return (yield)
    finally:
        if "arena_cli.run" in sys.modules:
            _check_the_arenas_of_run(item)


def _check_the_arenas_of_run(item: pytest.Item) -> None:
    from arena_client.runtime.base import existing_runtimes
    from arena_core.errors import ArenaError

    for runtime in existing_runtimes():
        if runtime.debug and runtime.log.quiet and runtime.heap.usable:
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(ArenaError):
                patch.setenv("PYTEST_CURRENT_TEST", f"{item.nodeid} (teardown)")
                runtime.engine.check(0)
                runtime.collect_findings()
