"""`remote=` on real clusters of three primaries on loopback."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from servers import SECRET, Cluster, redis_server, tls_options, wait_for  # noqa: F401
from support import Images, assert_same, column, count_ours, once_each, with_workers
from tiers_support import IDENTITY, OTHER, Watched, child, eventually, in_child, items, keys, read_through, values

from epochless import DataLoader, cached, memoize
from epochless._store import backoff
from epochless._store.remote import client, sweep, tier, topology
from epochless._store.remote.address import Endpoint
from epochless._store.tiers import BUSY
from epochless.cli import main

KEYS = keys(60)
MISSES = [None] * 60
PASSWORD = "MOVE"  # which is hidden in messages, and must not be in redirections
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def secret_and_short_pauses(monkeypatch):
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    monkeypatch.setattr(backoff, "SHORTEST_BACKOFF", 0.05)


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """One to share, and one for each test that spoils it. They start together, since each takes 2 seconds."""
    with contextlib.ExitStack() as stack:

        def start():
            return stack.enter_context(Cluster(tmp_path_factory.mktemp("cluster"), spares=1))

        yield [start() for _ in range(5)]


@pytest.fixture
def cluster(clusters):
    """The one that most tests share, empty. Its slots may have been moved, but never to its spare node."""
    clusters[0].ready().on_each("FLUSHALL")
    return clusters[0]


@pytest.fixture
def own_cluster(clusters):
    with clusters.pop() as cluster:
        yield cluster.ready()


@pytest.fixture
def trips(monkeypatch):
    """The port of each round trip's node."""
    ports, start = [], client.Client.start
    monkeypatch.setattr(
        client.Client, "start", lambda self, *more: ports.append(self._endpoint.port) or start(self, *more)
    )
    monkeypatch.setattr(tier, "_renew", lambda reference: None)
    return ports


def name_of(key):
    return f"epochless:1:{IDENTITY.hex()}:v:{key.hex()}"


def keys_on(cluster, node, among=KEYS):
    return [key for key in among if cluster.owner_of(cluster.slot_of(name_of(key))) is node]


def another(cluster, slot):
    return cluster.nodes[(cluster.nodes.index(cluster.owner_of(slot)) + 1) % 3]


def without(lost, among=KEYS):
    return [None if key in lost else value for key, value in zip(among, values(among), strict=True)]


# Finding the nodes


def test_any_nodes_url_finds_all_values(cluster):
    stored = [*items(KEYS), (b"{a}\0*\r\n", os.urandom(5_000_000)), (b"is empty", b"")]
    asked, expected = map(list, zip(*stored, strict=True))
    Watched(remote=cluster.url).save(stored)
    *shares, spare = cluster.on_each("DBSIZE")
    assert (sum(shares), spare) == (62, 0)
    assert min(shares) > 0
    for url in *(node.url for node in cluster.nodes), cluster.url.replace("127.0.0.1", "localhost") + "/0":
        tiers = Watched(remote=url)
        assert tiers.fetch(asked[:1]) + tiers.fetch([*asked[1:], b"not there"]) == [*expected, None]
        tiers.abandon([b"not there"])
        assert not tiers.warnings


def test_a_batch_takes_one_round_trip_to_each_node_each_way(cluster, trips):
    tiers, each_once = Watched(remote=cluster.url), {node.port: 1 for node in cluster.nodes[:3]}
    read_through(tiers, keys(1))
    assert len(trips) == 4  # two to find the nodes
    for step in lambda: tiers.fetch(keys(256)), lambda: tiers.save(items(keys(256))), lambda: tiers.fetch(keys(256)):
        trips.clear()
        step()
        assert collections.Counter(trips) == each_once
    assert sum(cluster.on_each("DBSIZE")) == 256  # no lease is left


def test_a_single_server_is_not_asked_about_clusters(redis_server):  # noqa: F811
    tiers = Watched(remote=redis_server.url)
    tiers.fetch(KEYS[:1])
    assert redis_server.command("KEYS", "*") == [name_of(KEYS[0]).replace(":v:", ":l:").encode()]
    tiers.save(items(KEYS))
    tiers.forget(None)
    assert b"cluster" not in redis_server.command("INFO", "commandstats")


def test_nodes_that_announce_no_address(cluster):
    slot = cluster.slot_of(name_of(KEYS[0]))
    cluster.on_each("CONFIG", "SET", "cluster-preferred-endpoint-type", "unknown-endpoint")
    try:
        tiers = Watched(remote=cluster.url)
        assert read_through(tiers, KEYS) == 60
        for _ in cluster.moving(slot, another(cluster, slot)):
            assert tiers.fetch(KEYS) == values(KEYS)
        tiers.forget(None)
        assert (sum(cluster.on_each("DBSIZE")), tiers.warnings) == (0, {})
    finally:
        cluster.on_each("CONFIG", "SET", "cluster-preferred-endpoint-type", "ip")


def test_tls_a_password_and_host_names(tmp_path, monkeypatch):
    certificate, options = tls_options(tmp_path, "DNS:localhost")
    options += ["--tls-cluster", "yes"]
    options += ["--cluster-announce-hostname", "localhost", "--cluster-preferred-endpoint-type", "hostname"]
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # or each connection reads all the system's certificates
    with Cluster(tmp_path, *options, tls=True, password=PASSWORD) as cluster:
        url = f"{cluster.ready().url.replace('127.0.0.1', 'localhost')}?ssl_ca_certs={certificate}"
        tiers = Watched(remote=url)
        assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [60, 0]
        slot = cluster.slot_of(name_of(KEYS[0]))
        source, target = cluster.owner_of(slot), another(cluster, slot)
        source.command("DEL", name_of(KEYS[0]))
        for node in dict.fromkeys([target, source, *cluster.nodes]):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [1, 0]
        assert Watched(remote=cluster.url + "?ssl_cert_reqs=none").fetch(KEYS) == values(KEYS)
        tiers.forget(None)
        assert (cluster.on_each("DBSIZE"), tiers.warnings) == ([0, 0, 0], {})


def test_an_account_with_the_documented_rights_and_one_without(cluster):
    rights = "+eval +get +mget +set +strlen +pexpire +scan +unlink ~epochless:*"
    cluster.on_each("ACL", "SETUSER", "job", "reset", "on", ">pw", *rights.split())
    url = cluster.url.replace("//", "//job:pw@")
    tiers = Watched(remote=url)
    assert read_through(tiers, KEYS) == 60
    assert "it is a cluster, but CLUSTER SLOTS fails" in tiers.warnings["remote-unreachable"]
    with pytest.raises(ConnectionError, match="CLUSTER SLOTS"):  # or one node's values alone would go
        tiers.forget(None)
    cluster.on_each("ACL", "SETUSER", "job", "+cluster|slots", "+cluster|nodes", "+asking", "~{epochless:*")
    tiers = Watched(remote=url)
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [60, 0]
    tiers.forget(None)
    assert (sum(cluster.on_each("DBSIZE")), tiers.warnings) == (0, {})


def test_a_database_number_is_explained(cluster):
    if cluster.nodes[0].command("CONFIG", "GET", "cluster-databases"):
        pytest.skip("this server's clusters may have more databases")
    tiers = Watched(remote=cluster.url + "/3")
    assert tiers.fetch(KEYS) == MISSES
    assert "leave the database's number out" in tiers.warnings["remote-unreachable"]


def test_the_forms_of_a_nodes_address():
    asked = Endpoint("asked", 1)
    nodes = [[b"::1", 2, b"a"], [b"", 3, b"b"], [None, 4, b"c", []], [b"?", 5, b"d", [b"ip", b"127.0.0.2"]]]
    found = topology.SlotMap.parse([[0, 1, *nodes]], asked)
    assert list(map(str, found.nodes.values())) == ["[::1]:2", "asked:3", "asked:4", "127.0.0.2:5"]
    assert found.owners[:3] == [("::1", 2), ("::1", 2), None]
    lines = b"a ::1:2@12,name,shard-id=x myself,master - 0 0 7 connected 0-2 9 [9->-b] [4-<-b]\nb :3@13 slave a 0 0 7 x"
    assert list(topology.members(lines, asked)) == [
        topology.Member("a", ("::1", 2), "name", True, 7, {0, 1, 2, 9}, {(9, "b"), (4, "b")}),
        topology.Member("b", ("asked", 3), "", False, 7, set(), set()),
    ]


# Leases


class Slow(Images):
    def __getitem__(self, index):
        time.sleep(0.002)  # so that the runs overlap
        return super().__getitem__(index)


def test_two_runs_load_each_sample_once_between_them(cluster, log):
    def run(node):
        loader = DataLoader(cached(Slow(150, log), remote=node.url), 10, shuffle=True, generator=torch.manual_seed(0))
        barrier.wait()
        return sorted(column(loader, 1))

    barrier = FORK.Barrier(2)
    with child(run, cluster.nodes[0]) as first, child(run, cluster.nodes[2]) as second:
        assert first.result() == second.result() == list(range(150))
    late = cached(Slow(150, log), remote=cluster.nodes[1].url)
    assert_same(list(DataLoader(late, 10, **with_workers(2))), list(torch.utils.data.DataLoader(Images(150), 10)))
    assert log.counts() == once_each(150)


def test_leases_lie_beside_their_values_and_are_renewed_on_every_node(cluster):
    holder, waiter = Watched(remote=cluster.url), Watched(remote=cluster.url)
    assert (holder.fetch(KEYS), waiter.fetch(KEYS)) == (MISSES, [BUSY] * 60)
    leases = [f"{{{name_of(keys_on(cluster, node)[0])}}}:l" for node in cluster.nodes[:3]]
    assert [cluster.command("PEXPIRE", lease, 10**8) for lease in leases] == [1, 1, 1]
    wait_for(lambda: all(0 < cluster.command("PTTL", lease) <= 4000 for lease in leases))
    holder.save(items(KEYS[:20]))
    holder.abandon(KEYS[20:40])
    assert waiter.fetch(KEYS) == [*values(KEYS[:20]), *MISSES[:20], *[BUSY] * 20]
    for each in holder, waiter:
        each.abandon(KEYS)


def test_a_fork_while_other_threads_are_inside_calls(cluster):
    tiers, done = Watched(remote=cluster.url), threading.Event()
    tiers.save(items(KEYS))

    def use(at):
        return read_through(tiers, [*KEYS, *keys(at, at + 1)]), tiers.warnings

    def churn(at):
        while not done.is_set():
            assert use(at := at + 1) == (1, {})

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(churn, at) for at in (10**6, 10**7)]
        try:
            assert [in_child(use, 1000 + number) for number in range(5)] == [(1, {})] * 5
        finally:
            done.set()
    assert [thread.result() for thread in threads] == [None, None]


# Resharding


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_every_operation_at_each_step_of_a_slots_move(cluster, steps, trips):
    tiers, slot = Watched(remote=cluster.url), cluster.slot_of(name_of(KEYS[0]))
    tiers.save(items(KEYS))
    move = cluster.moving(slot, another(cluster, slot))
    for _ in range(steps):
        next(move)
    assert tiers.fetch(KEYS) == Watched(remote=cluster.url).fetch(KEYS) == values(KEYS)
    tiers.save([(KEYS[0], b"newer")])
    assert tiers.fetch(KEYS[:1]) == [b"newer"]
    tiers.forget(KEYS[:1])
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [1, 0]
    tiers.forget(None)
    assert sum(cluster.on_each("DBSIZE")) == 0
    assert read_through(tiers, KEYS) == 60
    list(move)  # which fails if a name is on both nodes
    assert eventually(lambda: (trips.clear(), read_through(tiers, KEYS), len(trips))[1:] == (0, 3))
    assert not tiers.warnings


def test_resharding_in_mid_run_gives_the_right_batches_and_loads_nothing_again(cluster, log):
    def reshard():
        seen = set()
        while len(seen) < 30 and not done.is_set():
            for slot in {cluster.slot_of(name) for name in cluster.on_each("RANDOMKEY") if name} - seen:
                list(cluster.moving(slot, another(cluster, slot)))
                seen.add(slot)
        done.set()

    done = FORK.Event()
    expected = list(torch.utils.data.DataLoader(Images(90), 10))
    with child(reshard) as mover:
        loader = DataLoader(cached(Slow(90, log), remote=cluster.url, memory=0), 10, **with_workers(2, persistent=True))
        try:
            while not done.is_set() and mover.is_alive():
                assert_same(list(loader), expected)
        finally:
            done.set()
            mover.result()
        assert_same(list(loader), expected)
        loader.close()
    assert log.counts() == once_each(90)


def test_invalidation_finds_values_that_move_behind_its_scan(cluster, monkeypatch):
    tiers, scan = Watched(remote=cluster.url), sweep._scan
    tiers.save(items(KEYS))
    slot, dodges = cluster.slot_of(name_of(KEYS[0])), 2

    def dodged_scan(router, nodes, pattern):
        nonlocal dodges
        target = another(cluster, slot)
        yield from scan(router, [node for node in nodes if node.port == target.port], pattern)
        if (dodges := dodges - 1) >= 0:
            list(cluster.moving(slot, target))
        yield from scan(router, [node for node in nodes if node.port != target.port], pattern)

    monkeypatch.setattr(sweep, "_scan", dodged_scan)
    tiers.forget(None)
    assert sum(cluster.on_each("DBSIZE")) == 0
    dodges = 100
    tiers.save(items(KEYS))
    with pytest.raises(ConnectionError, match="keeps moving"):
        tiers.forget(None)


def test_a_new_node_is_used_and_invalidated_from_its_first_value(own_cluster):
    tiers, new = Watched(remote=own_cluster.url), own_cluster.nodes[3]
    tiers.save(items(KEYS))
    for _ in own_cluster.moving(own_cluster.slot_of(name_of(KEYS[0])), new):
        assert tiers.fetch(KEYS) == values(KEYS)
        tiers.forget(None)
        assert own_cluster.on_each("DBSIZE") == [0] * 4
        assert (read_through(tiers, KEYS), new.command("DBSIZE")) == (60, 1)
    assert not tiers.warnings


# Faults


def test_a_dead_node_costs_its_share_and_one_warning_even_if_the_url_names_it(own_cluster, log):
    def epoch(method):
        log.clear()
        assert_same(list(DataLoader(cache, 10, **with_workers(2, method))), expected)
        return len(log.events())

    cache = cached(Images(90, log), remote=own_cluster.url, memory=0)  # only its workers ever talk to the cluster
    expected, dead = list(torch.utils.data.DataLoader(Images(90), 10)), own_cluster.nodes[0]
    assert epoch("fork") == 90
    share = dead.command("DBSIZE")
    dead.stop()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [epoch("fork"), epoch("forkserver")] == [share, share]
    assert 0 < share < 60
    assert count_ours(caught) == 1
    assert any(f"The node 127.0.0.1:{dead.port} of the cache cluster" in str(each.message) for each in caught)
    for which in None, range(90):
        with pytest.raises(ConnectionError, match=f"could not be invalidated .node 127.0.0.1:{dead.port}"):
            cache.invalidate(which)


def test_a_frozen_node_is_waited_for_once_and_used_again(cluster, trips, monkeypatch):
    monkeypatch.setattr(backoff, "SHORTEST_BACKOFF", 30)
    frozen = cluster.nodes[2]
    tiers, lost = Watched(remote=cluster.url), keys_on(cluster, frozen)
    living = [key for key in KEYS if key not in lost]
    tiers.save(items(KEYS))
    trips.clear()
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(frozen.process.pid, os.WUNTRACED)
        assert [read_through(tiers, KEYS) for _ in range(5)] == [len(lost)] * 5
        tiers.forget(living[:1])
        assert read_through(tiers, living) == 1
        assert trips.count(frozen.port) == 1
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    tiers.forget(lost[:1])  # which does not wait for the pause to end
    assert tiers.fetch(KEYS) == without(lost[:1])
    tiers.abandon(KEYS)
    assert list(tiers.warnings) == ["remote-unreachable"]


def test_a_replica_takes_a_dead_nodes_place(own_cluster):
    dead, replica = own_cluster.nodes[0], own_cluster.nodes[3]
    replica.command("CLUSTER", "REPLICATE", dead.id)
    reader, forgetter, lost = Watched(remote=dead.url), Watched(remote=replica.url), keys_on(own_cluster, dead)
    assert [read_through(reader, KEYS), read_through(forgetter, KEYS)] == [60, 0]
    wait_for(lambda: replica.command("DBSIZE") == len(lost))
    dead.stop()
    assert reader.fetch(KEYS) == without(lost)
    replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
    assert eventually(lambda: reader.fetch(KEYS) == values(KEYS), 60)
    wait_for(lambda: all(node.command("CLUSTER", "SLOTS")[0][2][1] == replica.port for node in own_cluster.nodes[1:]))
    forgetter.forget(lost[:1])
    assert reader.fetch(KEYS) == without(lost[:1])
    reader.abandon(KEYS)
    forgetter.forget(None)
    assert [node.command("DBSIZE") for node in own_cluster.nodes[1:]] == [0, 0, 0]
    assert list(reader.warnings) == ["remote-unreachable"]


def test_a_cluster_that_stops_for_one_lost_slot_says_how_to_avoid_that(own_cluster):
    tiers, slot = Watched(remote=own_cluster.url), own_cluster.slot_of(name_of(KEYS[0]))
    tiers.save(items(KEYS[1:]))
    owner = own_cluster.owner_of(slot)
    owner.command("CONFIG", "SET", "cluster-require-full-coverage", "yes")
    lost = keys_on(own_cluster, owner)
    owner.command("CLUSTER", "DELSLOTS", slot)
    assert eventually(lambda: tiers.fetch(KEYS) == without(lost))
    assert list(tiers.warnings) == ["remote-unreachable"]
    assert "cluster-require-full-coverage no" in tiers.warnings["remote-unreachable"]


def test_a_record_of_files_shares_its_entrys_node(cluster):
    """Or the entries whose records a dead node held would be served unchecked."""
    tiers, emptied, records = Watched(remote=cluster.url), cluster.nodes[1], [key + b"f" for key in KEYS]
    assert (tiers.fetch(records), Watched(remote=cluster.url).fetch(records)) == (MISSES, [BUSY] * 60)
    tiers.save(items(records + KEYS))
    assert sum(cluster.on_each("DBSIZE")) == 120
    emptied.command("FLUSHALL")
    found = [value is not None for value in tiers.fetch(records + KEYS)]
    tiers.abandon(records + KEYS)
    assert found[:60] == found[60:] != [True] * 60
    tiers.forget(None)
    assert (sum(cluster.on_each("DBSIZE")), tiers.warnings) == (0, {})


def test_a_full_node_is_named_and_the_others_go_on(cluster):
    tiers, full = Watched(remote=cluster.url), cluster.nodes[1]
    full.command("CONFIG", "SET", "maxmemory", 1)
    try:
        assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [60, len(keys_on(cluster, full))]
    finally:
        full.command("CONFIG", "SET", "maxmemory", 0)
    assert list(tiers.warnings) == ["remote-full"]
    assert f"The node 127.0.0.1:{full.port} " in tiers.warnings["remote-full"]


# Invalidating, and the command line


def test_invalidate_and_cache_clear_reach_every_node(cluster, log):
    def run():
        cache = cached(Images(30, log), remote=cluster.url)
        function = memoize(lambda number: log.add("call"), remote=cluster.nodes[1].url)
        log.clear()
        list(DataLoader(cache, 10)), list(map(function, range(20)))
        return cache, function, len(log.events())

    cache, function, loads = run()
    assert (loads, run()[2]) == (50, 0)
    cache.invalidate(range(10))
    assert run()[2] == 10
    function.cache_clear()
    assert run()[2] == 20
    cache.invalidate()
    assert run()[2] == 30


@pytest.mark.parametrize("kind", ["cluster", "single"])
def test_ls_and_clear(kind, cluster, redis_server, capsys, monkeypatch):  # noqa: F811
    def run(*words, status=0):
        assert main(words) == status
        return "".join(capsys.readouterr())

    server = cluster if kind == "cluster" else redis_server
    Watched(remote=server.url).save([*items(KEYS, 968), (KEYS[0] + b"f", bytes(968))])
    Watched(remote=server.url, identity=OTHER).save(items(KEYS[:1], 968))
    server.command("SET", "epochless:1:mine:v:0", "keep")
    monkeypatch.delenv("EPOCHLESS_SECRET")
    assert [line.split() for line in run("ls", server.url).splitlines()] == [
        ["IDENTITY", "ENTRIES", "SIZE", "NODES"],
        [IDENTITY.hex()[:12], "60", "61", "kB", "3" if kind == "cluster" else "1"],
        [OTHER.hex()[:12], "1", "1", "kB", "1"],
    ]
    assert "2 identities start with '0'" in run("clear", server.url, "0", status=1)
    assert "no identity starts with 'Numbers'" in run("clear", server.url, "Numbers", status=1)
    assert "Leave out --unused" in run("clear", server.url, "--unused", "3d", status=1)
    assert run("clear", server.url, OTHER.hex()[:12]).startswith("Removed 1 entries")
    assert run("clear", server.url).startswith("Removed 60 entries")
    assert run("ls", server.url) == f"{server.url} holds no cached samples.\n"
    assert server.command("GET", "epochless:1:mine:v:0") == b"keep"
    refused = run("ls", server.url.replace("//", "//nobody:hunter2@"), status=1)
    assert "could not be listed" in refused
    assert "hunter2" not in refused
