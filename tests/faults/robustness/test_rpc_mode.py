"""An rpc arena outlasts a stop at either end, and any size of reply."""

import time

import grpc
import numpy as np
import pytest

import arena_client as ac
from arena_broker.rpc.replies import PendingEffects
from arena_client.arena import runtime_of
from arena_core.records import Corruption
from arena_proto import addresses, arena_pb2_grpc, limits
from arena_proto import arena_pb2 as pb
from tests.support.brokers import eventually
from tests.support.peers import Peer
from tests.support.processes import stopped


def test_a_client_stopped_in_a_call_for_longer_than_its_timeout_keeps_its_arena(host, job):
    job.run("""
        arena = connect(mode="rpc")
        kept = arena.from_array(np.arange(4))
        session = arena._runtime.session
        session.timeout = 1
        sent = threading.Thread(target=lambda: outcome.append(arena.stats().live_blocks))
        outcome, before = [], session.rpcs
    """)
    with stopped(host.process.pid):  # so that the client is certain to be stopped in its call
        job.run("sent.start(); time.sleep(0.1); assert session.rpcs > before")
        with stopped(job.pid):
            time.sleep(1.5)
    assert job.run("sent.join(); outcome, kept.read().tolist()") == ([1], [0, 1, 2, 3])


@pytest.mark.parametrize("poison", [False, True])
def test_a_free_does_not_wait_for_a_stopped_broker_and_loses_nothing(host, poison):
    with host.connect(mode="rpc", poison=poison) as arena:
        kept, blocks = arena.from_array(np.arange(4)), [arena.zeros(16) for _ in range(100)]
        view, calls = blocks[0].numpy(), arena._runtime.session.rpcs
        with stopped(host.process.pid):
            for block in blocks:
                block.free()
        # With poison, the first free gives the broker half a second, and the rest do not try.
        assert arena._runtime.session.rpcs - calls == poison
        assert kept.read().tolist() == [0, 1, 2, 3]
        assert arena.stats().live_blocks == 1
        assert np.isnan(view).all() == poison
        assert arena.trim() == 0
        late = arena.zeros(16)
        view = late.numpy()
        late.free()
        assert np.isnan(view).all() == poison


def test_the_watchdogs_thread_ends_when_calls_do_and_returns_with_them(host, job):
    watching = "'arena-watchdog' in {each.name for each in threading.enumerate()}"
    job.run("arena = connect(mode='rpc'); arena.stats()")
    eventually(lambda: not job.run(watching))
    with stopped(host.process.pid), pytest.raises(ac.ArenaError, match="did not answer in time"):
        job.run("arena._runtime.session.timeout = 0.1; arena.stats()")


@pytest.fixture
def plain(host):
    """A stub with gRPC's default limit on the size of a reply, and an arena's token."""
    with grpc.insecure_channel(addresses.grpc_target(host.socket)) as channel:
        stub = arena_pb2_grpc.ArenaServiceStub(channel)
        token = stub.OpenArena(pb.OpenArenaRequest()).token
        yield stub, token
        stub.CloseArena(pb.CloseArenaRequest(token=token))


def test_a_reset_too_large_for_one_reply_comes_in_pages(plain):
    stub, token = plain
    request = pb.AllocRequest(token=token, sizes=[0] * limits.BATCH)
    made = [block for _ in range(9) for block in stub.Alloc(request).block_ids]
    pages = [stub.Reset(pb.ResetRequest(token=token)).effects]
    while pages[-1].more:
        pages.append(stub.Inspect(pb.InspectRequest(token=token, more_effects=True)).effects)
    assert sum(page.ByteSize() for page in pages) > limits.MESSAGE_BYTES
    assert [block for page in pages for block in page.dead] == made


def test_a_listing_too_large_for_one_reply_comes_in_pages(plain):
    stub, token = plain
    name = "x" * limits.NAME_BYTES
    scope = stub.EnterScope(pb.EnterScopeRequest(token=token, name=name)).scope_id
    made = stub.Alloc(pb.AllocRequest(token=token, sizes=[0] * 20_000, scope_id=scope)).block_ids
    request = pb.InspectRequest(token=token, live_blocks=True)
    pages = [stub.Inspect(request)]
    while pages[-1].next_page:
        request.page = pages[-1].next_page
        pages.append(stub.Inspect(request))
    assert sum(page.ByteSize() for page in pages) > limits.MESSAGE_BYTES
    assert [block.id for page in pages for block in page.blocks] == list(made)


def test_a_linked_client_that_asks_for_no_pages_is_sent_every_reclaimed_block(host):
    with Peer(host, "rpc") as peer:
        for _ in range(5):
            peer.Alloc(sizes=[0] * limits.BATCH)
        effects = peer.Reset().effects
    assert (len(effects.dead), effects.more) == (5 * limits.BATCH, False)


def test_the_python_client_reads_every_page(host):
    with host.connect(mode="rpc") as arena:
        heap = arena._runtime.heap

        def allocate_in_bulk():
            heap.call(pb.AllocRequest(sizes=[0] * limits.BATCH), pb.AllocResponse)

        allocate_in_bulk()
        last = arena.alloc(8)
        assert [block.size for block in heap.reports.live_blocks()] == [0] * limits.BATCH + [8]
        for _ in range(limits.PAGE_DEAD // limits.BATCH):
            allocate_in_bulk()
        last = arena.alloc(8)
        arena.reset()
        assert not last.alive


def test_corruptions_beyond_one_page_follow_in_the_next():
    pending, pages = PendingEffects(paged=True), [pb.Effects(), pb.Effects()]
    changed = list(range(limits.PAGE_CORRUPTIONS + 1))
    pending.corruptions += (Corruption(True, address, None, 0) for address in changed)
    pending.first_page(pages[0], ())
    pending.next_page(pages[1])
    assert [page.more for page in pages] == [True, False]
    assert [each.address for page in pages for each in page.corruptions] == changed


def test_an_arena_lost_in_the_middle_of_an_allocation_says_so(host, monkeypatch):
    with host.connect(mode="rpc") as arena:
        runtime = runtime_of(arena)
        local = runtime.heap.mirror.local

        def lose_after_the_reply(address):
            runtime.life.lose("the broker has gone")
            return local(address)

        monkeypatch.setattr(runtime.heap.mirror, "local", lose_after_the_reply)
        with pytest.raises(ac.BrokerUnavailableError, match="the broker has gone"):
            arena.alloc(64)
