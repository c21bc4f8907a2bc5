"""One address that comes to lead to another server, as a managed service's does."""

import contextlib
import socket
import socketserver
import threading

from servers import SECRET, Server

from epochless import cached


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        def pump(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            threading.Thread(target=pump, args=(far, self.request), daemon=True).start()
            pump(self.request, far)


def test_a_client_leaves_a_demoted_server_and_stores_again(tmp_path, monkeypatch):
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    with Server(tmp_path) as demoted, Server(tmp_path) as promoted, relay:
        relay.target, relay.daemon_threads, relay.block_on_close = demoted.port, True, False
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            cache = cached(list(range(8)), remote=f"redis://127.0.0.1:{relay.server_address[1]}")
            cache[0]
            demoted.command("REPLICAOF", "127.0.0.1", promoted.port)
            relay.target = promoted.port
            assert list(cache) == list(range(8))
            stored = promoted.command("DBSIZE")
            cache.invalidate(3)
            assert (stored >= 7, promoted.command("DBSIZE") < stored) == (True, True)
        finally:
            relay.shutdown()
