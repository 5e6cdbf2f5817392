"""A store's location works as it is written or is refused by name, and a pooler may stand before the server."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from itertools import permutations
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from stored_formats import FORMAT_1, load, query
from stored_shop import shop

from greenroom import Approve, Operations, Runner, StoreError
from support import until

LIBPQ_OPTIONS = """hostaddr passfile require_auth channel_binding connect_timeout client_encoding keepalives
    keepalives_idle keepalives_interval keepalives_count tcp_user_timeout replication gssencmode sslmode requiressl
    sslnegotiation sslcompression sslcert sslkey sslcertmode sslrootcert sslcrl sslcrldir sslsni requirepeer
    ssl_min_protocol_version ssl_max_protocol_version gsslib gssdelegation service target_session_attrs
    load_balance_hosts host port dbname user password"""


def test_a_connection_string_is_refused_and_not_shown():
    settings = "host=db", "Password = hunter2", "dbname='my runs'", "PWD=hunter2"
    strings = [joint.join(chosen) for joint in (" ", ";", "\n") for chosen in permutations(settings, 2)]
    others = "app:hunter2@db/runs", "app:hun/hunter2@db", "db/runs?password=hunter2", "postgresql:/app:hunter2@db"
    for store in *strings, *others, "jdbc:postgresql://db?password=hunter2", "postgres://db?password=a&hunter2=b":
        with pytest.raises(StoreError, match=r"file path|Percent-encode") as caught:
            Operations(store)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "path", ["env=prod/runs.db", "data/user=ann/runs.db", "./host=a.db", "ann@home.db", "12:30.db"]
)
def test_an_unusual_path_is_still_a_path(path):
    assert Operations(path).location == str(Path(path).absolute())


async def test_an_option_that_cannot_be_honoured_is_refused_by_name(postgres_url):
    for name in *LIBPQ_OPTIONS.split(), "search_path":
        with pytest.raises(StoreError, match=rf"(option|its) {name} ") as caught:
            await Operations(f"{postgres_url.partition('?')[0]}?{name}=require-hunter2").__aenter__()
        assert "hunter2" not in str(caught.value)


async def test_options_take_effect(postgres_url):
    server = urlsplit(postgres_url)
    login = f"port={server.port}&user={server.username}&password={server.password}&dbname={server.path[1:]}"
    rest = "connect_timeout=5&channel_binding=prefer&keepalives=0&application_name=c++"
    url = f"postgresql://{server.hostname}/?{login}&{rest}&options={quote('-c work_mem=7MB')}"
    async with Operations(url) as operations:
        assert await operations.store._rows("SHOW work_mem") == [("7MB",)]
        assert await query(postgres_url, "SELECT FROM pg_stat_activity WHERE application_name = 'greenroom: c++'")


@pytest.fixture(
    params=["", "search_path,jit,lock_timeout,idle_in_transaction_session_timeout"], ids=["plain", "ignoring"]
)
async def pooled_url(request, postgres_url):
    """The test's database, behind a PgBouncer in session mode."""
    if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("PgBouncer is not installed (Debian: apt-get install pgbouncer)")
    server = urlsplit(postgres_url)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users").write_text(f'"{server.username}" "{server.password}"\n')
        lines = [
            "[databases]",
            f"* = host={server.hostname} port={server.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "pool_mode = session",
            "auth_type = scram-sha-256",
            "auth_file = users",
            f"ignore_startup_parameters = {request.param}",
        ]
        Path(folder, "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        # PgBouncer refuses to run as root.
        not_root = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
        with subprocess.Popen([*not_root, program, "pgbouncer.ini"], cwd=folder) as pooler:
            try:
                await until(is_listening)
                yield server._replace(netloc=f"{server.username}:{server.password}@127.0.0.1:{port}").geturl()
            finally:
                pooler.kill()


@pytest.mark.parametrize("fixture", [None, FORMAT_1], ids=["new", "upgraded"])
async def test_pgbouncer_in_session_mode(pooled_url, postgres_url, effects, fixture):
    if fixture:
        await load(fixture, postgres_url)
    async with Runner(shop(effects.add), store=pooled_url, host="local") as runner:
        paused = await runner.run("refund")
    async with Runner(shop(effects.add), store=pooled_url, host="local") as runner:
        answers = {each.id: Approve() if each.kind == "approval" else "visa" for each in paused.interrupts}
        assert (await runner.resume(paused.run_id, answers)).output == "refunded, 7 visa"
        assert await runner.store._rows("SHOW idle_in_transaction_session_timeout") == [("5s",)]
    assert sorted(effects.all()) == ["lookup", "price", "refund"]
    assert await query(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


async def test_announcements_pass_through_pgbouncer(pooled_url):
    async with Operations(pooled_url) as sender, Operations(pooled_url) as receiver:
        heard = []
        listening = asyncio.create_task(receiver.store.listen(heard.extend))

        async def announced():
            await sender.store.announce(range(1000))
            return set(heard) == set(range(1000))

        await until(announced)
        listening.cancel()
