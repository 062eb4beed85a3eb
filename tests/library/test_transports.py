"""One suite for the three transports, and how one is chosen."""

import os
import signal
import stat
import time
from pathlib import Path

import pytest
import torch
from processes import Job, failure, results

import samestep
from samestep.comm import Route, arena, relay
from samestep.errors import PeerError

EVERY = pytest.mark.parametrize(("count", "name"), [(1, "alone"), (3, "shared"), (3, "network")])
SEVERAL = pytest.mark.parametrize("name", ["shared", "network"])


def connect(name):
    transport = samestep.Run(lanes=5)._session.transport
    assert transport.name == name
    return transport


def noise(size, *key):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@EVERY
def test_a_meeting_gives_everyone_every_note_and_tensor(count, name):
    def brought(rank):
        tensors = [
            torch.arange(6.0).view(2, 3).T.requires_grad_() + rank,
            torch.tensor(rank == 1),
            torch.zeros(0, rank),
            torch.full((rank + 1,), 0.3, dtype=torch.bfloat16),
            torch.tensor([rank + 1j], dtype=torch.complex128).conj(),
        ]
        return {"text": "é\n" * 400 * rank, "numbers": [0.1 + rank, 2**70, float("inf")]}, tensors

    def script():
        transport = connect(name)
        messages = transport.all_gather("hello", *brought(transport.rank))
        assert len(messages) == transport.size == count
        for rank, message in enumerate(messages):
            assert message.payload == brought(rank)[0]
            assert_equal(message.tensors, brought(rank)[1])

    results(count, script, transport=name)


@EVERY
def test_messages_of_any_size_survive_a_slow_reader(count, name):
    sizes = [0, 1, 900, 960, 1024, 65_400, 1 << 16, 9_000_001, 3, 70_000]

    def script():
        transport = connect(name)
        for turn in range(2 * len(sizes)):
            size = [sizes[(turn + rank * turn) % len(sizes)] for rank in range(count)]
            mine = noise(size[transport.rank], turn, transport.rank)
            messages = transport.all_gather("bytes", turn, [mine])
            if turn % count == transport.rank:
                time.sleep(0.005)
            for rank, message in enumerate(messages):
                assert message.payload == turn
                assert torch.equal(message.tensors[0], noise(size[rank], turn, rank))

    results(count, script, transport=name)


@pytest.mark.parametrize("spin", [False, True])
def test_the_barrier_keeps_many_quick_meetings_apart(spin):
    def script():
        transport = connect("shared")
        transport.barrier.spin = spin
        for turn in range(200):
            notes = [each.payload for each in transport.all_gather("turn", [turn, transport.rank])]
            assert notes == [[turn, rank] for rank in range(5)]

    results(5, script)


@EVERY
def test_a_channel_brings_each_bucket_to_its_owner_and_each_result_to_all(count, name):
    buckets = [[range(192), range(640, 704)], [], [range(192, 640), range(704, 70_400)]][:count]
    rows, size = [2, 1, 3][:count], 70_400

    def parts(row, owner):
        return [row[bucket.start : bucket.stop] for bucket in buckets[owner]]

    def script():
        transport = connect(name)
        me = transport.rank
        route = Route(size, rows, buckets, [list(range(each)) for each in rows])
        channel = transport.channel(route, torch.device("cpu"))
        assert [row.count_nonzero() for row in channel.rows] == [0] * rows[me]
        for turn in range(5):
            for index, row in enumerate(channel.rows):
                row.copy_(noise(size, turn, me, index))
            transport.all_gather("filled")
            channel.collect()
            every = [noise(size, turn, r, i) for r in range(count) for i in range(rows[r])]
            assert len(channel.inbox) == len(buckets[me])
            for number, terms in enumerate(channel.inbox):
                assert_equal(terms, [parts(row, me)[number] for row in every])
            for number, part in enumerate(parts(channel.results[me], me)):
                part.copy_(parts(noise(size, turn, me), me)[number])
                if turn % 2:
                    channel.offer(number + 1)
            channel.publish()
            if turn % count == me:
                time.sleep(0.01)
            for rank, row in enumerate(channel.results):
                assert_equal(parts(row, rank), parts(noise(size, turn, rank), rank))
            channel.release()

    results(count, script, transport=name)


@EVERY
def test_relay_and_broadcast_copy_more_than_fits_in_a_round(count, name):
    def held(rank):
        large = noise(5_000_000, rank).view(torch.int32)
        return [large, noise(12, rank).view(3, 4).T, torch.tensor(rank), torch.zeros(0, 2)]

    def script():
        transport = connect(name)
        me = transport.rank
        targets = [torch.zeros(900_000, dtype=torch.uint8) for _ in range(7)]
        moves = [
            relay.Move(
                i % count,
                900_000,
                noise(900_000, i) if i % count == me else None,
                target if me != 1 else None,
            )
            for i, target in enumerate(targets)
        ]
        relay.relay(transport, "moves", moves)
        for i, target in enumerate(targets):
            assert torch.equal(target, noise(900_000, i) * (me != 1))
        tensors = held(me)
        relay.broadcast(transport, "weights", tensors)
        assert all(map(torch.equal, tensors, held(0)))

    results(count, script, transport=name)


@SEVERAL
def test_different_calls_are_listed_by_process(name):
    def script():
        transport = connect(name)
        with pytest.raises(samestep.SamestepError, match=r"process 0: step.*\n  process 1: save"):
            transport.all_gather("save" if transport.rank == 1 else "step")

    results(2, script, transport=name)


@SEVERAL
def test_a_dead_peer_is_named_by_those_who_wait(name):
    def script():
        transport = connect(name)
        transport.all_gather("ready")
        if transport.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PeerError, match=r"(?i)process 1"):
            transport.all_gather("step")
        os._exit(7)

    statuses = [each.status for each in Job(2, script, transport=name).wait(30)]
    assert statuses == [7, -signal.SIGKILL]


def chosen(**options):
    run = samestep.Run(lanes=2, threads=1, **options)
    return run.transport, run.gather(run.rank)


def test_the_choice_is_automatic_and_can_be_forced():
    assert results(1, chosen)[0] == ("alone", [0])
    assert results(2, chosen)[0] == ("shared", [0, 1])
    assert results(2, lambda: chosen(transport="network"))[0] == ("network", [0, 1])
    assert "needs one process" in failure(2, chosen, transport="alone")


def without_shared_memory(method):
    def refuse(*_):
        raise PermissionError("not in this sandbox")

    setattr(arena.Arena, method, refuse)
    return chosen()


@pytest.mark.parametrize("method", ["create", "attach"])
def test_without_shared_memory_the_network_is_used_with_one_notice(method):
    main, other = Job(2, without_shared_memory, method).wait()
    assert main.value == other.value == ("network", [0, 1])
    assert main.output.count("not in this sandbox") == 1
    assert not other.output


def test_forced_shared_memory_does_not_fall_back():
    assert "Use transport='auto'" in failure(2, without_shared_memory, "attach", transport="shared")


def test_shared_memory_is_private_and_has_no_name_that_could_outlive_a_kill(tmp_path):
    def script():
        transport = connect("shared")
        route = Route(128, [1, 1], [[range(64)], [range(64, 128)]], [[0, 1]])
        channel = transport.channel(route, torch.device("cpu"))
        transport.all_gather("ready", None, [channel.rows[0], torch.zeros(100_000)])
        (tmp_path / str(transport.rank)).touch()
        time.sleep(60)

    job = Job(2, script)
    try:
        while len(list(tmp_path.iterdir())) < 2:
            assert all(each.is_alive() for each in job.processes), job.output(0)
            time.sleep(0.01)
        for process in job.processes:
            home = Path(f"/proc/{process.pid}")
            mapped = [line for line in (home / "maps").read_text().splitlines() if " rw-s " in line]
            assert any("/memfd:samestep-" in line for line in mapped)
            assert all(line.endswith("(deleted)") for line in mapped)
            files = [fd.stat() for fd in (home / "fd").iterdir() if "memfd:" in os.readlink(fd)]
            assert {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in files} == {(0o600, 0)}
    finally:
        job.send(signal.SIGKILL)
    assert [each.status for each in job.wait()] == [-signal.SIGKILL] * 2
