"""A real Valkey or Redis server on loopback. Import the fixtures that a test module needs."""

import os
import shutil
import socket
import subprocess

import pytest

SECRET = "a secret that only these tests use"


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
        for attempts_left in reversed(range(5)):  # Someone else may take the port before the server does.
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                self.port = probe.getsockname()[1]
            try:
                self.start()
                break
            except RuntimeError as error:
                if not attempts_left or "already in use" not in str(error):
                    raise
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

        connection = valkey.Connection(host="127.0.0.1", port=self.port, password=self._password)
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


@pytest.fixture
def redis_server(tmp_path_factory, monkeypatch):
    """A running, empty server, with EPOCHLESS_SECRET set."""
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server
