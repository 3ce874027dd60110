"""Networks and disks of a test's own. They need no privileges, and change nothing outside them."""

import os
import select
import subprocess

import pytest

from nodes import DEADLINE

_ENVIRONMENT = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


class Namespace:
    """Lasts as long as a process that waits in it for the end of its input."""

    def __init__(self, kind, parent=None):
        unshare = [*parent.enter, "unshare"] if parent else ["unshare", "--map-root-user"]
        self._holder = subprocess.Popen(
            [*unshare, kind, "sh", "-c", "echo made; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = self._holder.pid
        # What to put in front of a command to run it here.
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials", kind]
        # Until it has spoken, the process may still be in this machine's own namespace.
        assert select.select([self._holder.stdout], [], [], DEADLINE)[0]
        if (answer := self._holder.stdout.readline()) != "made\n":
            self.close()
            pytest.skip(f"this user may not make a namespace: {answer}")

    def run(self, script, *arguments, or_skip=False):
        command = [*self.enter, "sh", "-ec", script, "sh", *arguments]
        result = subprocess.run(
            command, env=_ENVIRONMENT, capture_output=True, text=True, timeout=DEADLINE
        )
        if or_skip and result.returncode != 0:
            pytest.skip(f"a namespace here cannot run `{script}`: {result.stderr}")
        assert result.returncode == 0, result.stderr

    def close(self):
        with self._holder:
            self._holder.kill()


class Namespaces:
    def __init__(self):
        self._made = []

    def make(self, kind, parent=None):
        self._made.append(Namespace(kind, parent))
        return self._made[-1]

    def close(self):
        for namespace in self._made:
            namespace.close()


class Network:
    """A host for each name, all on one bridge."""

    def __init__(self, namespaces, names):
        switch = namespaces.make("--net")
        switch.run(
            "ip link add name switch up type bridge; ip link add type veth; nft add table ip trial",
            or_skip=True,
        )
        self.hosts = {name: namespaces.make("--net", switch) for name in names}
        self.addresses = {name: f"192.0.2.{i + 1}" for i, name in enumerate(names)}
        for i, (name, host) in enumerate(self.hosts.items()):
            veth = f"type veth peer name eth0 netns {host.pid}"
            switch.run(f"ip link add name port{i} up master switch {veth}")
            host.run(
                f"ip address add {self.addresses[name]}/24 dev eth0; "
                "ip link set eth0 up; ip link set lo up"
            )

    def cut(self, name, others=None):
        """Drops the packets between a host and `others`, or all hosts, and tells no sender."""
        others = others or [other for other in self.hosts if other != name]
        addresses = ", ".join(self.addresses[other] for other in others)
        rule = "table ip cut {{ chain in {{ type filter hook input priority 0; {} drop; }}; }}"
        self.hosts[name].run('nft "$1"', rule.format(f"ip saddr {{ {addresses} }}"))
        for other in others:
            self.hosts[other].run('nft "$1"', rule.format(f"ip saddr {self.addresses[name]}"))

    def heal(self):
        for host in self.hosts.values():
            host.run("nft flush ruleset")
