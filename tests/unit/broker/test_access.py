"""Who gets in, and what one client can do to another's memory."""

import errno
import grp
import mmap
import os
import stat

import pytest

from arena_broker.daemon.sockets import Sockets
from arena_broker.errors import StartupError
from arena_core import linux
from arena_proto import addresses
from arena_proto import arena_pb2 as pb
from tests.support.brokers import Broker
from tests.support.peers import (
    KIB,
    MIB,
    NOBODY,
    SOMEBODY,
    TEAM,
    Link,
    Peer,
    needs_root,
    refused,
    stranger,
)

DENIED = (errno.EACCES, errno.EACCES)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_sockets_are_the_owners_whatever_the_umask():
    before = os.umask(0)
    try:
        broker = Broker()
    finally:
        os.umask(before)
    with broker:
        assert mode_of(broker.socket) == mode_of(addresses.link_path(broker.socket)) == 0o600
        assert mode_of(broker.directory / "broker.sock.held") == 0o700
        if os.geteuid() == 0:
            broker.directory.chmod(0o755)
            with stranger(broker, NOBODY, TEAM) as (errors, _):
                assert errors == DENIED


@pytest.fixture(scope="module")
def shared():
    with Broker(f"--group={TEAM}") as broker:
        broker.directory.chmod(0o755)
        yield broker


@needs_root
def test_a_group_lets_in_its_members_only(shared):
    with stranger(shared, NOBODY, TEAM) as (errors, ticket):
        assert errors == (0, 0)
        Peer(shared, ticket=ticket, name="member")
        assert [c.uid for c in shared.status().clients if c.name == "member"] == [NOBODY]
    with stranger(shared, NOBODY, NOBODY) as (errors, _):
        assert errors == DENIED


@needs_root
def test_only_its_owner_or_root_replaces_or_removes_a_buffer(shared):
    with (
        stranger(shared, NOBODY, TEAM) as (_, first),
        stranger(shared, SOMEBODY, TEAM) as (_, second),
        stranger(shared, SOMEBODY, TEAM) as (_, unclaimed),
        Peer(shared) as root,
    ):
        owner, other = Peer(shared, ticket=first), Peer(shared, ticket=second)
        early = other.BeginPublish(name="w", size=KIB).segment  # while the name is still free
        published = owner.publish("w")
        for attempt in (
            lambda: other.BeginPublish(name="w", size=KIB),
            lambda: other.CommitPublish(name="w", segment_id=early.id),
            lambda: other.Unpublish(name="w"),
            lambda: shared.stub.Unpublish(pb.UnpublishRequest(name="w", ticket=unclaimed)),
        ):
            with refused("PERMISSION_DENIED", f"belongs to user {NOBODY}"):
                attempt()
        assert other.Attach(name="w").segment.id == published.id
        owner.publish("w")
        root.Unpublish(name="w")


def test_a_caller_with_no_link_has_no_identity_and_so_no_buffers(host):
    with Peer(host) as owner, Peer(host, "rpc", linked=False) as unknown:
        owner.publish("w")
        for call in (unknown.Attach, unknown.Unpublish, unknown.BeginPublish):
            with refused("FAILED_PRECONDITION", "link"):
                call(name="w")


def test_a_new_directory_is_private_or_the_groups(folder):
    Sockets(folder / "own/s", None)
    assert mode_of(folder / "own") == 0o700
    Sockets(folder / "ours/s", grp.getgrgid(os.getegid()).gr_name)
    assert mode_of(folder / "ours") == 0o750
    with pytest.raises(StartupError, match="no group called"):
        Sockets(folder / "s", "no-such-group")


def test_a_directory_that_anybody_can_write_is_refused(folder):
    folder.chmod(0o777)
    with pytest.raises(StartupError, match="any user can replace"):
        Sockets(folder / "s", None)


@needs_root
@pytest.mark.parametrize(
    ("planted", "kind", "socket"),
    [
        ("d", "directory", "d/s"),
        ("d", "directory", "d/deeper/s"),
        ("d", "link", "d/s"),
        ("d", "link", "d/deeper/s"),
        ("s.held", "directory", "s"),
        ("s.lock", "file", "s"),
        ("s.lock", "link", "s"),
    ],
)
def test_what_another_user_planted_is_refused(folder, planted, kind, socket):
    folder.chmod(0o1777)  # like /tmp
    (target := folder / "target").mkdir()
    path = folder / planted
    {"directory": path.mkdir, "file": path.touch, "link": lambda: path.symlink_to(target)}[kind]()
    os.lchown(path, NOBODY, NOBODY)
    with pytest.raises(StartupError, match="another user"):
        Sockets(folder / socket, None)
    assert not any(target.iterdir())


def test_a_file_in_the_sockets_place_is_left_alone(folder):
    (folder / "s").write_text("precious")
    with pytest.raises(StartupError, match="not a socket"):
        Sockets(folder / "s", None)
    assert (folder / "s").read_text() == "precious"


def test_tokens_are_long_and_are_shown_nowhere(host):
    with Peer(host) as one, Peer(host, "rpc") as two:
        one.fetch_files().lease(KIB)
        held = host.directory / "broker.sock.held"
        shown = [str(host.status()), host.log, *(f"{p} {p.read_text()}" for p in held.iterdir())]
        assert one.token != two.token
        for token in (one.token, two.token):
            assert len(token) >= 32
            assert not any(token in text for text in shown)
        for guess in ("", two.token[:-1], two.link.ticket):
            with refused("UNAUTHENTICATED"):
                host.stub.Reset(pb.ResetRequest(token=guess))


def test_a_ticket_and_a_token_open_one_arena_each(host):
    with Peer(host) as first:
        with refused("INVALID_ARGUMENT", "ticket"):
            Peer(host, ticket=first.link.ticket)
        with refused("INVALID_ARGUMENT", "earlier broker"):
            Peer(host, resume={"token": first.token})


def test_another_arenas_blocks_are_out_of_reach(host):
    with Peer(host, "rpc") as victim, Peer(host, "rpc") as other:
        (block,) = victim.Alloc(sizes=[256]).block_ids
        extent = {"block_id": block}
        victim.Fill(target=extent, pattern=b"v")
        for attempt in (
            lambda: list(other.Read(source=extent)),
            lambda: other.Fill(target=extent, pattern=b"o"),
            lambda: other.Free(block_ids=[block]),
        ):
            with refused("NOT_FOUND"):
                attempt()
        other.Reset(deferred={"releases": [{"block_id": block}]})
        assert next(victim.Read(source=extent)).data == b"v" * 256


def test_another_arenas_segments_are_out_of_reach(host):
    with Peer(host) as victim, Peer(host) as other:
        for segment in (victim.lease(MIB), victim.BeginPublish(name="w", size=MIB).segment):
            error, fds = other.link.fetch(segment_id=segment.id)
            assert "does not hold" in error
            assert not fds
            with refused("NOT_FOUND"):
                other.ReturnSegments(segment_ids=[segment.id])
            with refused("NOT_FOUND"):
                other.CommitPublish(name="w", segment_id=segment.id)
            with Peer(host, resume={"token": "t" * 32, "attached": [segment]}) as claimant:
                assert not claimant.link.fetch(segment_id=segment.id)[1]
            claim = {"token": f"{segment.id:032}", "leased": [segment]}
            with Peer(host, resume=claim) as claimant:
                assert not claimant.link.fetch(segment_id=segment.id)[1]
            with victim.descriptor(segment) as fd:
                assert os.fstat(fd).st_blocks


def test_an_unclaimed_link_is_given_nothing(host):
    link = Link(host)
    assert link.fetch(files=True) == ("give the ticket to OpenArena first", [])
    link.close()


def test_host_segments_and_the_page_cannot_be_resized_or_sealed_further(host):
    with Peer(host) as job, job.descriptor(job.fetch_files().lease(MIB)) as segment:
        for fd in (segment, job.page_fd):
            for size in (0, 2 * MIB):
                with pytest.raises(PermissionError):
                    os.ftruncate(fd, size)
            with pytest.raises(PermissionError):
                linux.add_seals(fd, linux.SEAL_WRITE)


def test_a_reader_cannot_write_a_host_buffer(host):
    with Peer(host) as owner, Peer(host) as reader:
        owner.publish("w")
        with reader.descriptor(reader.Attach(name="w").segment) as fd:
            with pytest.raises(PermissionError):
                mmap.mmap(fd, 0)
            with pytest.raises(PermissionError):
                os.pwrite(fd, b"x", 0)


def test_a_returned_host_segment_is_freed_under_a_client_that_keeps_it(host):
    with Peer(host) as job, job.descriptor(segment := job.lease(MIB)) as fd:
        assert os.fstat(fd).st_blocks * 512 == MIB
        job.ReturnSegments(segment_ids=[segment.id])
        assert os.fstat(fd).st_blocks == 0
