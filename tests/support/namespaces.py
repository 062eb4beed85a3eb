"""Hosts for tests and benchmarks: network namespaces on one bridge, cut off from all else."""

import contextlib
import ctypes
import functools
import os
import secrets
import shutil
import subprocess


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@functools.cache
def available():
    if os.geteuid() != 0 or not shutil.which("ip"):
        return False
    try:
        with hosts(1):
            return True
    except subprocess.CalledProcessError:
        return False


def address(index):
    return f"10.77.0.{index + 1}"


@contextlib.contextmanager
def hosts(count, rate=None):
    """The names of `count` namespaces. `rate`, such as "1gbit", limits what each may send."""
    switch, *names = (f"samestep-{secrets.token_hex(4)}" for _ in range(count + 1))
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for index, name in enumerate(names):
            peer = ["peer", "name", "wire", "netns", name]
            _ip("-n", switch, "link", "add", f"port{index}", "type", "veth", *peer)
            _ip("-n", switch, "link", "set", f"port{index}", "master", "bridge0", "up")
            _ip("-n", name, "address", "add", f"{address(index)}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _ip("-n", name, "link", "set", device, "up")
            if rate:
                shape = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms"]
                _ip("netns", "exec", name, "tc", "qdisc", "add", "dev", "wire", *shape)
        yield names


def unplug(name):
    _ip("-n", name, "link", "set", "wire", "down")


def plug(name):
    _ip("-n", name, "link", "set", "wire", "up")


def join(name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def enter(names, counts):
    """Moves a process of a `Job` to its host, where host i has `counts[i]` processes."""
    rank, host = int(os.environ["RANK"]), 0
    while rank >= counts[host]:
        rank, host = rank - counts[host], host + 1
    join(names[host])
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE")
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(
        MASTER_ADDR=address(0), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(counts[host])
    )
