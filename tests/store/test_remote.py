"""The server tier, against a real server on loopback."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import SECRET, Server, redis_server, tls_options  # noqa: F401
from tiers_support import IDENTITY, OTHER, Watched, child, eventually, in_child, items, keys, read_through, values

from epochless._store import backoff
from epochless._store.remote import client
from epochless._store.remote import tier as remote
from epochless._store.tiers import BUSY, TierOptions, Tiers

KEYS = keys(50)
MISSES = [None] * 50
PASSWORD = "hunter2"
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def secret_and_short_pauses(monkeypatch):
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    monkeypatch.setattr(backoff, "SHORTEST_BACKOFF", 0.05)


@pytest.fixture
def server(request):
    return request.getfixturevalue("redis_server")


def name_of(key, identity=IDENTITY):
    return f"epochless:1:{identity.hex()}:v:{key.hex()}"


@pytest.mark.parametrize("scheme", ["redis", "valkey"])
def test_values_reach_another_machine_and_its_disk(server, tmp_path, scheme):
    url = server.url.replace("redis", scheme) + "/3"
    stored = [*items(KEYS), (b"\0*\r\n" * 4, os.urandom(5_000_000)), (b"is empty", b"")]
    asked, expected = map(list, zip(*stored, strict=True))
    Watched(remote=url).save(stored)
    tiers = Watched(tmp_path, remote=url)
    assert tiers.fetch([*asked, asked[0], b"not there"]) == [*expected, expected[0], None]
    assert Watched(remote=url, identity=OTHER).fetch(KEYS) == Watched(remote=server.url).fetch(KEYS) == MISSES
    server.stop()
    assert tiers.fetch(asked) == expected
    assert not tiers.warnings


def test_a_batch_takes_one_round_trip_each_way(server, monkeypatch):
    trips, start = [], client.Client.start
    monkeypatch.setattr(client.Client, "start", lambda *args: trips.append(1) or start(*args))
    monkeypatch.setattr(remote, "_renew", lambda reference: None)
    assert read_through(Watched(remote=server.url), keys(256)) == 256
    assert len(trips) == 2
    assert server.command("DBSIZE") == 256  # no lease is left


def test_the_stored_form_of_format_1_is_read(server):
    signature = bytes.fromhex("19f032102619c7a0c14642254e0d07d50228f61ea7cd742cbaca847f0d0c019d")
    server.command("SET", name_of(KEYS[1]), signature + b"a value")
    assert Watched(remote=server.url).fetch(KEYS[1:2]) == [b"a value"]


# Options


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{PASSWORD}@127.0.0.1",
        f":{PASSWORD}@127.0.0.1",
        f"redis://:{PASSWORD}",
        f"redis://user:{PASSWORD}",
        f"redis://user:{PASSWORD}/x@127.0.0.1",
        f"redis://{PASSWORD}#x@127.0.0.1",
        f"redis://{PASSWORD}?x@127.0.0.1",
        f"redis://:{PASSWORD}@[127.0.0.1",
        f"redis://:{PASSWORD}@127.0.0.1/db",
        f"redis://:{PASSWORD}@127.0.0.1?decode_responses=1",
        f"redis://:{PASSWORD}@127.0.0.1?socket_timeout=0",
        f"redis://127.0.0.1?socket_timeout={PASSWORD}",
        f"redis://127.0.0.1?ssl_password={PASSWORD}",
        f"redis://:{PASSWORD}@127.0.0.1:7000,127.0.0.1:7001",
        f"rediss://:{PASSWORD}@127.0.0.1?ssl_cert_reqs=never",
        f"rediss://:{PASSWORD}@127.0.0.1?ssl_cert_reqs=none&ssl_check_hostname=true",
    ],
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ValueError, match="remote=") as caught:
        TierOptions.parse(None, None, url)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_options_can_be_pickled_and_show_no_secret():
    options = TierOptions.parse(None, None, f"rediss://user:{PASSWORD}@127.0.0.1/1?password={PASSWORD}")
    assert pickle.loads(pickle.dumps(options)) == options
    assert repr(options) == "TierOptions(directory=None, disk=None, remote=Address(shown='rediss://127.0.0.1:6379'))"


def test_a_missing_secret_or_client_says_how_to_get_one(monkeypatch):
    monkeypatch.delenv("EPOCHLESS_SECRET")
    with pytest.raises(ValueError, match=r"export EPOCHLESS_SECRET=.*token_hex"):
        TierOptions.parse(None, None, "redis://127.0.0.1")
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(ImportError, match=r"pip install valkey"):
        TierOptions.parse(None, None, "redis://127.0.0.1")


LATE_SECRET = """
import multiprocessing, multiprocessing.forkserver, os, sys
from epochless._store.tiers import TierOptions, Tiers

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([])
    multiprocessing.forkserver.ensure_running()
    os.environ["EPOCHLESS_SECRET"] = "set after the fork server started"
options = TierOptions.parse(None, None, sys.argv[1])  # as a decorator does: again in every worker

def work(sent):
    assert "EPOCHLESS_SECRET" not in os.environ
    for each in (sent, options, TierOptions.parse(None, None, sys.argv[1])):
        print(Tiers(each, bytes(16), "", print).fetch([b"12345678"]))

if __name__ == "__main__":
    Tiers(options, bytes(16), "", print).save([(b"12345678", b"value")])
    multiprocessing.get_context("forkserver").Process(target=work, args=(options,)).start()
"""


def test_a_worker_of_a_fork_server_without_the_secret(server, tmp_path, monkeypatch):
    monkeypatch.delenv("EPOCHLESS_SECRET")
    (tmp_path / "train.py").write_text(LATE_SECRET)
    run = subprocess.run([sys.executable, tmp_path / "train.py", server.url], capture_output=True, text=True)
    assert run.stdout == "[b'value']\n" * 3, run.stderr


def test_a_password_works_and_appears_in_no_message(tmp_path):
    with Server(tmp_path, password=PASSWORD) as server:
        tiers = Watched(remote=server.url)
        assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [50, 0]
        wrong = Watched(remote=server.url.replace(PASSWORD, PASSWORD + "0"))
        assert read_through(wrong, KEYS) == 50
    with Server(tmp_path, "--rename-command", "AUTH", "") as server:  # Its error quotes the arguments.
        echoed = Watched(remote=server.url.replace("//", f"//:{PASSWORD * 30}@"))
        assert read_through(echoed, KEYS) == 50
    for each in (tiers, wrong, echoed):
        assert each.fetch(KEYS) == MISSES
        with pytest.raises(ConnectionError) as caught:
            each.forget(None)
        assert list(each.warnings) == ["remote-unreachable"]
        assert PASSWORD not in str(each.warnings) + "".join(traceback.format_exception(caught.value))


def test_tls_checks_the_certificate_and_the_name_unless_told_not_to(tmp_path):
    certificate, options = tls_options(tmp_path, "IP:127.0.0.1")
    with Server(tmp_path, *options, tls=True) as server:
        trusting = f"{server.url}?ssl_ca_certs={certificate}"
        tiers = Watched(remote=trusting)
        assert read_through(tiers, KEYS) == 50
        assert in_child(read_through, tiers, KEYS) == read_through(tiers, KEYS) == 0
        assert not tiers.warnings
        for url in (server.url, trusting.replace("127.0.0.1", "localhost")):
            doubting = Watched(remote=url)
            assert doubting.fetch(KEYS) == MISSES
            assert "certificate" in doubting.warnings["remote-unreachable"]
        unchecked = [f"{server.url}?ssl_cert_reqs={typed}" for typed in ("none", "None", "CERT_NONE")]
        for url in *unchecked, trusting.replace("127.0.0.1", "localhost") + "&ssl_check_hostname=false":
            careless = Watched(remote=url)
            assert (careless.fetch(KEYS), careless.warnings) == (values(KEYS), {})


# Signatures


@pytest.mark.parametrize("case", ["flipped", "cut", "empty", "unsigned", "other key", "other source", "other secret"])
def test_a_wrong_signature_is_a_miss_and_is_replaced(server, tmp_path, monkeypatch, case):
    tiers = Watched(tmp_path, remote=server.url)
    for identity in (IDENTITY, OTHER):
        Watched(remote=server.url, identity=identity).save(items(KEYS))
    stored = server.command("GET", name_of(KEYS[0]))
    with monkeypatch.context() as patch:
        patch.setenv("EPOCHLESS_SECRET", "another secret")
        Watched(remote=server.url).save(items(KEYS[:1]))
    wrong = {
        "flipped": stored[:-1] + bytes([stored[-1] ^ 1]),
        "cut": stored[:20],
        "empty": b"",
        "unsigned": stored[32:],
        "other key": server.command("GET", name_of(KEYS[1])),
        "other source": server.command("GET", name_of(KEYS[0], OTHER)),
        "other secret": server.command("GET", name_of(KEYS[0])),
    }
    server.command("SET", name_of(KEYS[0]), wrong[case])
    assert tiers.fetch(KEYS) == Watched(tmp_path).fetch(KEYS) == [None, *values(KEYS[1:])]
    assert list(tiers.warnings) == ["remote-signature"]
    tiers.save(items(KEYS[:1]))
    assert Watched(remote=server.url).fetch(KEYS) == values(KEYS)


# Leases


def test_runs_that_share_only_the_server_load_each_key_once(server):
    barrier = FORK.Barrier(3)

    def run(batch):
        tiers, loaded = Watched(remote=server.url), []
        barrier.wait()
        for at in range(0, 600, batch):
            waiting = keys(at, at + batch)
            while waiting:
                found = dict(zip(waiting, tiers.fetch(waiting), strict=True))
                mine = [key for key in waiting if found[key] is None]
                tiers.save(items(mine))
                loaded += mine
                waiting = [key for key in waiting if found[key] is BUSY]
        return loaded

    with child(run, 10) as first, child(run, 15) as second, child(run, 20) as third:
        assert sorted(first.result() + second.result() + third.result()) == sorted(keys(600))


def test_only_the_holder_ends_a_lease(server):
    holder, waiter = Watched(remote=server.url), Watched(remote=server.url)
    assert holder.fetch(KEYS) == holder.fetch(KEYS) == MISSES
    waiter.abandon(KEYS)
    assert in_child(lambda: (holder.abandon(KEYS), holder.fetch(KEYS))[1]) == [BUSY] * 50
    holder.save(items(KEYS[:1]))
    holder.abandon(KEYS[1:2])
    assert waiter.fetch(KEYS[:3]) == [*values(KEYS[:1]), None, BUSY]


def test_a_slow_loader_keeps_its_lease_and_a_killed_one_loses_it(server, monkeypatch):
    monkeypatch.setattr(remote, "LEASE_SECONDS", 1.0)
    tiers, leased = Watched(remote=server.url), FORK.Event()

    def load_for_ever():
        tiers.fetch(KEYS)
        leased.set()
        signal.pause()

    with child(load_for_ever):
        assert leased.wait(30)
        assert not eventually(lambda: tiers.fetch(KEYS) != [BUSY] * 50, seconds=1.6)
    assert eventually(lambda: tiers.fetch(KEYS) == MISSES, seconds=3)


def test_a_fetch_that_is_interrupted_keeps_no_lease(server):
    def strict(cause, message):
        raise UserWarning(message)

    server.command("SET", name_of(KEYS[0]), b"unsigned")
    tiers = Tiers(TierOptions.parse(None, None, server.url), IDENTITY, "", strict)
    with pytest.raises(UserWarning, match="signature"):
        tiers.fetch(KEYS)
    assert Watched(remote=server.url).fetch(KEYS) == MISSES


def test_a_fork_while_other_threads_are_inside_calls(server):
    tiers, done = Watched(remote=server.url), threading.Event()
    tiers.save(items(KEYS))

    def churn(at):
        while not done.is_set():
            assert read_through(tiers, [*KEYS, *keys(at, at + 1)]) == 1
            at += 1

    def use(at):
        return read_through(tiers, [*KEYS, *keys(at, at + 1)]), tiers.warnings

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(churn, at) for at in (10**6, 10**7)]
        try:
            assert [in_child(use, 1000 + number) for number in range(15)] == [(1, {})] * 15
        finally:
            done.set()
    assert [thread.result() for thread in threads] == [None, None]
    assert not tiers.warnings


# Faults


def test_a_server_that_is_down_costs_one_warning_and_is_used_again(server):
    tiers = Watched(remote=server.url)
    assert read_through(tiers, KEYS) == 50
    server.stop()
    assert [read_through(tiers, KEYS) for _ in range(3)] == [50] * 3
    server.start()
    assert eventually(lambda: read_through(tiers, KEYS) == 0)
    assert list(tiers.warnings) == ["remote-unreachable"]


def test_a_restart_between_two_calls_costs_only_misses(server):
    tiers = Watched(remote=server.url)
    tiers.save(items(KEYS))
    server.restart()
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [50, 0]
    assert not tiers.warnings


def test_a_frozen_server_costs_a_bounded_wait(server):
    tiers = Watched(remote=server.url + "?socket_timeout=0.3")
    tiers.save(items(KEYS))
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    started = time.monotonic()
    assert [read_through(tiers, KEYS[:1]) for _ in range(50)] == [1] * 50
    assert time.monotonic() - started < 3
    server.process.send_signal(signal.SIGCONT)
    assert eventually(lambda: tiers.fetch(KEYS[1:]) == values(KEYS[1:]))
    assert list(tiers.warnings) == ["remote-unreachable"]


@pytest.mark.parametrize("answer", [b"$1000000\r\n", b"HTTP/1.1 400 Bad Request\r\n"])
def test_a_server_that_trickles_or_talks_nonsense_costs_a_bounded_wait(answer):
    done = threading.Event()

    def serve(listener):
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(answer)
            while not done.wait(0.02):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        tiers = Watched(remote=f"redis://127.0.0.1:{listener.getsockname()[1]}?socket_timeout=0.2")
        started = time.monotonic()
        found = tiers.fetch(KEYS)
        done.set()
    assert time.monotonic() - started < 3
    assert (found, list(tiers.warnings)) == (MISSES, ["remote-unreachable"])


def test_a_full_server_serves_what_it_holds_and_keeps_nobody_waiting(server):
    tiers, more = Watched(remote=server.url), keys(50, 100)
    tiers.save(items(KEYS))
    assert tiers.fetch(more) == MISSES
    server.command("CONFIG", "SET", "maxmemory", 1)
    tiers.save(items(more))
    other = Watched(remote=server.url)
    assert other.fetch(KEYS + more) == values(KEYS) + MISSES
    assert list(tiers.warnings) == list(other.warnings) == ["remote-full"]
    server.command("CONFIG", "SET", "maxmemory", 0)
    assert [read_through(tiers, more), read_through(tiers, more)] == [50, 0]


def test_a_server_without_scripts_still_caches(server):
    server.command("ACL", "SETUSER", "default", "-eval")
    tiers = Watched(remote=server.url)
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [50, 0]
    assert list(tiers.warnings) == ["remote-refused"]


def test_a_value_that_is_too_large_is_skipped_and_its_lease_ends(server, monkeypatch):
    monkeypatch.setattr(remote, "LARGEST_VALUE", 1000)
    tiers = Watched(remote=server.url)
    assert read_through(tiers, KEYS) == 50
    assert Watched(remote=server.url).fetch(KEYS) == MISSES
    assert list(tiers.warnings) == ["remote-too-large"]


# Forgetting


def test_forgetting_reaches_both_tiers_and_no_other_source(server, tmp_path):
    tiers, other = Watched(tmp_path, remote=server.url), Watched(remote=server.url, identity=OTHER)
    tiers.save(items(KEYS) + items(keys(50, 12_000), 1))  # more than one step of the scan
    other.save(items(KEYS))
    tiers.forget(KEYS[:1])
    assert tiers.fetch(KEYS) == [None, *values(KEYS[1:])]
    tiers.abandon(KEYS)
    tiers.forget(None)
    assert server.command("DBSIZE") == 50
    assert (tiers.fetch(KEYS), other.fetch(KEYS)) == (MISSES, values(KEYS))


@pytest.mark.parametrize("which", [KEYS, None])
@pytest.mark.parametrize("fault", ["down", "refusing"])
def test_forgetting_raises_if_the_server_may_keep_a_value(server, tmp_path, which, fault):
    tiers = Watched(tmp_path, remote=server.url)
    tiers.save(items(KEYS))
    if fault == "down":
        server.stop()
    else:
        server.command("ACL", "SETUSER", "default", "-unlink")
    with pytest.raises(ConnectionError, match=r"could not be invalidated.*version="):
        tiers.forget(which)
    assert Watched(tmp_path).fetch(KEYS) == MISSES
