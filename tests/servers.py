"""Real Valkey or Redis servers on loopback, single or as a cluster. Import the fixtures that a test module needs."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

SECRET = "a secret that only these tests use"


def reserve_port():
    """A socket that is bound and never listens. While it is open, the system gives its port to nobody who asks for a
    free one, and a server that is told the number can still listen there, and again after a restart."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1" if sys.platform == "linux" else "", 0))  # BSD shares a port only with the wildcard
    return reservation


def tls_options(folder, name):
    """A new certificate for that name, and the options of a server that shows it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    return certificate, [*files, "--tls-auth-clients", "no"]


class Server:
    """Keeps nothing on disk, so a restart empties it. `url` stays the same."""

    def __init__(self, folder, *options, password=None, tls=False):
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        if self._program is None:
            hint = "No server found: run `apt-get install valkey-server` (or redis-server), or `brew install valkey`."
            (pytest.fail if os.environ.get("CI") else pytest.skip)(hint)
        self._options = ["--bind", "127.0.0.1", "--save", "", "--dir", str(folder), *map(str, options)]
        self._options += ["--requirepass", password] if password else []
        self._password, self._tls = password, tls
        self.process = None
        self._reservation = reserve_port()
        self.port = self._reservation.getsockname()[1]
        self.start()
        self.url = f"{'rediss' if tls else 'redis'}://{f':{password}@' if password else ''}127.0.0.1:{self.port}"

    def start(self):
        port = ["--port", "0", "--tls-port", str(self.port)] if self._tls else ["--port", str(self.port)]
        self.process = subprocess.Popen(
            [self._program, *port, *self._options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        log = ""
        for line in self.process.stdout:
            log += line
            if "ready to accept connections" in line.lower():
                self.process.stdout.close()  # or a long log would fill the pipe, and stop the server
                return
        self.stop()
        raise RuntimeError(f"The server did not start:\n{log}")

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process.stdout.close()
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    def command(self, *words):
        """Run one command as an administrator would, and return the raw reply."""
        import valkey

        kind, more = (valkey.SSLConnection, {"ssl_cert_reqs": "none"}) if self._tls else (valkey.Connection, {})
        connection = kind(host="127.0.0.1", port=self.port, password=self._password, socket_timeout=60, **more)
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        self._reservation.close()


def wait_for(condition):
    """For what a cluster's nodes tell each other in their own time."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the cluster did not get there"
        time.sleep(0.02)


class Cluster(contextlib.ExitStack):
    """Three primaries with a third of the slots each, and `spares` more with none. Use it after `ready()`: a new
    node refuses commands for 2 seconds, which several clusters can sit out together."""

    def __init__(self, folder, *options, spares=0, **access):
        super().__init__()
        with contextlib.ExitStack() as undo:
            self.nodes, buses = [], []
            for number in range(3 + spares):
                buses.append(undo.enter_context(reserve_port()).getsockname()[1])
                own = ["--cluster-port", buses[-1], "--cluster-config-file", f"{buses[-1]}.conf"]
                own += ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"]
                own += ["--cluster-allow-replica-migration", "no", "--repl-diskless-sync-delay", 0]
                node = undo.enter_context(Server(folder, *own, *options, **access))
                node.id = node.command("CLUSTER", "MYID")
                node.command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
                if number < 3:
                    node.command("CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
                for other, bus in zip(self.nodes, buses, strict=False):
                    node.command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
                self.nodes.append(node)
            self.push(undo.pop_all())
        self.url = self.nodes[0].url

    def ready(self):
        def is_ready(node):
            info, listed = node.command("CLUSTER", "INFO"), node.command("CLUSTER", "NODES")
            knows_all = all(other.id in listed for other in self.nodes)
            return knows_all and b"cluster_state:ok" in info and b"cluster_slots_ok:16384" in info

        wait_for(lambda: all(map(is_ready, self.nodes)))
        return self

    def slot_of(self, name):
        return self.nodes[1].command("CLUSTER", "KEYSLOT", name)

    def owner_of(self, slot):
        ranges = self.nodes[1].command("CLUSTER", "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def command(self, verb, name, *words):
        return self.owner_of(self.slot_of(name)).command(verb, name, *words)

    def on_each(self, *words):
        return [node.command(*words) for node in self.nodes]

    def moving(self, slot, target):
        """Move a slot as `redis-cli --cluster reshard` does, and stop after each of its three steps."""
        source = self.owner_of(slot)
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        yield
        while names := source.command("CLUSTER", "GETKEYSINSLOT", slot, 100):
            source.command("MIGRATE", "127.0.0.1", target.port, "", 0, 60_000, "KEYS", *names)
        yield
        for node in dict.fromkeys([target, source, *self.nodes]):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        yield


@pytest.fixture
def redis_server(tmp_path_factory, monkeypatch):
    """A running, empty server, with EPOCHLESS_SECRET set."""
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server
