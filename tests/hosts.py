"""Runs a command among test hosts made on this machine; in it, plain mpiexec spreads over them.

    python tests/hosts.py mpiexec -n 4 tilewise ccsd FILE
    python tests/hosts.py --hosts 3 --delay 1 --rate 100 pytest tests/comm/across_hosts.py

Each host has its own name, processes, /dev/shm and kernel cache, and a network device that leads
only to the other hosts. The rest of the file system is shared. All of it lives in Linux namespaces
that end with the command. It needs root, util-linux and iproute2.
"""

import argparse
import fcntl
import heapq
import itertools
import os
import select
import shlex
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

_INSIDE = "TILEWISE_TEST_HOSTS"  # their names, for the command
_NETWORK, _DEVICE, _MTU = "10.77.0.", "link0", 65000
_OWN_SYSTEM = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--kill-child"]
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_LAST_BYTE_OF_DESTINATION = 19  # in an IPv4 header
_BARE_HEADERS = 200  # bytes

# A host lives until its standard input is closed. Outside it, its first process has another number.
_BOOT = """set -e
read number rest </proc/self/stat
hostname "$1"
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs "$2"
echo $number
cat  # while the shell waits for it, it also reaps orphans
exit
"""
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
number=$(cat {folder}/"$1") && shift
exec nsenter --target "$number" --net --uts --ipc --mount --pid --wdns="$PWD" sh -c "$*"
"""


def switch(devices, delay, rate):
    """Pass packets on. Each leaves its host at ``rate`` bytes a second, and then takes ``delay``.

    Not every kernel has the queueing discipline netem, which would do the same.
    """
    under_way, order, free_at = [], itertools.count(), dict.fromkeys(devices.values(), 0.0)
    while True:
        patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for device in select.select(devices.values(), [], [], patience)[0]:
            packet = os.read(device, _MTU)
            if packet[0] >> 4 == 4 and packet[_LAST_BYTE_OF_DESTINATION] in devices:
                now = time.monotonic()
                free_at[device] = max(free_at[device], now) + len(packet) / rate
                # As under Linux's fair queueing, an acknowledgement need not wait behind data.
                leaves = now if len(packet) <= _BARE_HEADERS else free_at[device]
                heapq.heappush(under_way, (leaves + delay, next(order), packet))
        while under_way and under_way[0][0] <= time.monotonic():
            packet = heapq.heappop(under_way)[2]
            os.write(devices[packet[_LAST_BYTE_OF_DESTINATION]], packet)


def _shell(script, process=None):
    enter = [] if process is None else ["nsenter", "--target", str(process), "--net"]
    subprocess.run([*enter, "sh", "-ec", script], check=True)


def _plug_in(number, process=None):
    """A network device for a host, or else for this process; returns the switch's end of it."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _DEVICE.encode(), _IFF_TUN | _IFF_NO_PI))
    if process is not None:
        _shell(f"ip link set {_DEVICE} netns {process}")
    address = f"ip address add {_NETWORK}{number}/24 dev {_DEVICE}"
    _shell(f"{address}; ip link set lo up; ip link set {_DEVICE} mtu {_MTU} up", process)
    return device


def _run_among_hosts(arguments, folder):
    """This process is the login node, on which mpiexec runs but no rank does."""
    names = [f"host{n}" for n in range(1, arguments.hosts + 1)]
    cache, ssh, devices, hosts = folder / "cache", folder / "ssh", {}, []
    cache.mkdir()
    ssh.write_text(_SSH.format(folder=shlex.quote(str(folder))))
    ssh.chmod(0o755)
    lines = [f"{_NETWORK}{n} {name}\n" for n, name in enumerate([*names, "login"], 1)]
    (folder / "addresses").write_text("".join(["127.0.0.1 localhost\n", *lines]))
    (folder / "names").write_text("".join(f"{name}\n" for name in names))
    _shell("hostname login; mount -t tmpfs tmpfs /dev/shm")
    _shell(f"mount --bind {shlex.quote(str(folder))}/addresses /etc/hosts")
    for number, name in enumerate(names, 1):
        boot = [*_OWN_SYSTEM, "sh", "-c", _BOOT, "boot", name, cache]
        hosts.append(subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        process = int(hosts[-1].stdout.readline())
        (folder / name).write_text(str(process))
        devices[number] = _plug_in(number, process)
    devices[len(names) + 1] = _plug_in(len(names) + 1)
    link = devices, arguments.delay / 1e3, arguments.rate * 1e6
    threading.Thread(target=switch, args=link, daemon=True).start()
    environment = {
        _INSIDE: " ".join(names),
        "TILEWISE_CACHE_DIR": str(cache),
        # MPICH
        "HYDRA_HOST_FILE": str(folder / "names"),
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": str(ssh),
        "UCX_TLS": "tcp,self",
        "FI_PROVIDER": "tcp",
        # Open MPI 5
        "PRTE_MCA_prte_default_hostfile": str(folder / "names"),
        "PRTE_MCA_plm_ssh_agent": str(ssh),
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": "node:oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "PRTE_MCA_prte_tmpdir_base": "/dev/shm",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    return subprocess.run(arguments.command, env=os.environ | environment).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--hosts", type=int, choices=range(1, 254), metavar="N", default=2, help="(default: 2)")
    add("--delay", type=float, default=0.0, help="of each packet, in milliseconds")
    add("--rate", type=float, default=float("inf"), help="at which a host sends, in MB/s")
    add("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command or arguments.delay < 0 or arguments.rate <= 0:
        parser.error("give a command, a delay of at least 0 and a rate above 0")
    # Only in namespaces of its own does it set a host name, mount a file or add a device.
    if os.getpid() != 1 or os.environ.get(_INSIDE) != "":
        if os.geteuid():
            parser.error("making hosts needs root")
        again = [*_OWN_SYSTEM, "--mount-proc", sys.executable, *sys.argv]
        os.execvpe(again[0], again, os.environ | {_INSIDE: ""})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _run_among_hosts(arguments, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
