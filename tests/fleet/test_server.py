"""The server's side: its limits, a restart, TLS, and storage that is no local folder."""

import asyncio
import socket
import ssl
import subprocess
import threading
import uuid
from contextlib import ExitStack, suppress

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from temporalio.bridge import worker as bridge

from code_agent import ConfigError, create_agent
from code_agent.fleet import Ceiling, Worker
from code_agent.testing import call, say, shell, write
from code_agent.testing.temporal import temporal_server

LIMITS = {"history.maximumSignalsPerExecution": 25, "limit.historySize.error": 100_000}


async def test_a_task_outlives_the_limits_of_a_history_and_a_restart(
    fleet, scripted_model, tmp_path, monkeypatch
):
    """The server's limits are small here, and so is our share of them."""
    monkeypatch.setattr("code_agent.fleet.log.RUN_SIGNALS", 5)
    monkeypatch.setattr("code_agent.fleet.log.RUN_BYTES", 12_000)
    monkeypatch.setattr("code_agent.fleet.outbox.BATCH_S", 0.01)
    monkeypatch.setattr("code_agent.fleet.outbox.INLINE_PIECE", 4_000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--db-filename={tmp_path}/server.db"]
    flags += [f"--dynamic-config-value={name}={value}" for name, value in LIMITS.items()]
    _, url = fleet.repo()
    temporal, down = {"address": f"127.0.0.1:{port}"}, asyncio.Event()

    async def pause() -> str:
        """Wait."""
        await down.wait()
        return "Go on."

    text = "word " * 100
    scripted_model.script(
        [say(text, 100, 0.01), write("before.py", "1\n")],
        call("pause"),
        shell("seq 6000 > after.txt"),
        say("Done."),
    )
    with ExitStack() as server:
        await asyncio.to_thread(server.enter_context, temporal_server(*flags, port=port))
        worker = Worker(temporal, Ceiling("auto", "native", repos=[url], tools=[pause]), grace=0)
        async with worker, create_agent(temporal=temporal, repo_url=url) as agent:
            task = await agent.run("Go", custom_tools=["pause"])
            await fleet.until(task, "tool_call", name="pause")
            await asyncio.to_thread(server.close)
            down.set()
            await asyncio.to_thread(server.enter_context, temporal_server(*flags, port=port))
            result = await task.wait()
            again = await agent.attach(task.id)
            assert await again.wait() == result
            runs = await fleet.raw(task.id, temporal["address"])

            # A drain ends without the server too.
            scripted_model.script(call("pause"), when="Stranded", repeat=True)
            down.clear()
            brief = create_agent(temporal=temporal | {"heartbeat_timeout": 2}, repo_url=url)
            stranded = await brief.run("Stranded", custom_tools=["pause"])
            await fleet.until(stranded, "tool_call", name="pause")
            await stranded.detach()
            await asyncio.to_thread(server.close)
            await worker.drain()
            assert not stranded.workspace.exists()
    assert (result.error, [each.path for each in result.files]) == (None, ["after.txt", "before.py"])
    assert "".join(each.content for each in fleet.sound(task) if each.type == "token") == f"{text}Done."
    assert fleet.sound(again) == fleet.sound(task)
    assert sum(map(len, runs)) > LIMITS["limit.historySize.error"]


async def test_tls_and_the_api_key_follow_temporals_conventions(fleet, scripted_model, tmp_path, monkeypatch):
    """Through a proxy that wants a client certificate, as Temporal Cloud does."""
    key, certificate, sent = tmp_path / "key.pem", tmp_path / "cert.pem", bytearray()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=temporal.invalid"
    make += " -addext subjectAltName=DNS:temporal.invalid -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])

    async def copy(reader, writer):
        try:
            with suppress(OSError):
                while data := await reader.read(65536):
                    sent.extend(data)
                    writer.write(data)
        finally:
            writer.transport.abort()

    async def relay(reader, writer):
        back, forth = await asyncio.open_connection(*fleet.address.split(":"))
        copies.extend(map(asyncio.create_task, (copy(reader, forth), copy(back, writer))))

    copies, (_, url) = [], fleet.repo()
    proxy = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    (config := tmp_path / "temporal.toml").write_text(
        f'[profile.cloud]\naddress = "{address}"\n[profile.cloud.tls]\nserver_name = "temporal.invalid"\n'
        f'server_ca_cert_path = "{certificate}"\n'
        f'client_cert_path = "{certificate}"\nclient_key_path = "{key}"\n'
    )
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(config))
    # HTTP/2 has a code of one byte for "X", so this key can be seen on the wire.
    monkeypatch.setenv("TEMPORAL_API_KEY", api_key := "X" * 40)
    temporal = {"profile": "cloud", "task_queue": "tls"}
    scripted_model.script(shell(f"cat {config}; env"), say(f"It is {api_key}."))
    try:
        async with Worker(temporal, Ceiling("auto", "native", repos=[url]), grace=0):
            result = await create_agent(temporal=temporal).prompt("Go", repo_url=url)
        with pytest.raises(ConfigError, match=r"(?s)Cannot reach .*UnknownIssuer.* TLS settings"):
            await create_agent(temporal=address).run("Go", repo_url=url)
    finally:
        proxy.close()
        for each in copies:
            each.cancel()
        await asyncio.gather(*copies, return_exceptions=True)
    assert result.text == "It is [key]." and "profile.cloud" not in result.tool_calls[0].output
    assert "TEMPORAL_" not in result.tool_calls[0].output
    bits = "".join(f"{byte:08b}" for byte in sent)
    assert "11111100" * len(api_key) in bits or api_key.encode() in sent
    assert api_key.encode() not in b"".join(await fleet.raw(result.task_id))


class Remote(MemoryFileSystem):
    """Like FTP's, its connection serves one thread."""

    protocol, broken = "remote", False

    def __init__(self, **options):
        super().__init__(**options)
        self.thread = threading.get_ident()

    def _open(self, *arguments, **options):
        assert self.thread == threading.get_ident()
        if Remote.broken:
            raise OSError("the bucket is away")
        return super()._open(*arguments, **options)


async def test_storage_that_is_no_local_folder_and_that_fails(fleet, scripted_model, monkeypatch):
    fsspec.register_implementation("remote", Remote)
    _, url = fleet.repo()
    temporal = fleet.temporal | {
        "task_queue": "remote",
        "storage": f"remote://{uuid.uuid4().hex}",
        "attempts": 2,
    }
    scripted_model.script(shell("seq 50000 > numbers"), say("Done."), repeat=True)
    worker = Worker(temporal, Ceiling("auto", "native", repos=[url]), grace=0)
    async with worker, create_agent(temporal=temporal, repo_url=url) as agent:
        result = await agent.prompt("Go")
        assert result.files[0].added == 50_000 and sum(map(len, await fleet.raw(result.task_id))) < 200_000
        monkeypatch.setattr(Remote, "broken", True)
        with pytest.raises(ConfigError, match="The storage failed: the bucket is away"):
            await agent.run("Go " * 100_000)
        scripted_model.script(shell("seq 50000 > numbers"), when="Fail", repeat=True)
        error = (await agent.prompt("Fail")).error
    assert error.code == "crashed" and error.message.endswith("The storage failed: the bucket is away")


async def test_a_drain_ends_even_if_temporals_last_step_hangs(fleet, monkeypatch):
    """It does so by itself about once in thirty drains on a loaded machine."""
    finalize, reached = bridge.Worker.finalize_shutdown, []

    async def hang(self):
        reached.append(await finalize(self))
        await asyncio.Event().wait()

    monkeypatch.setattr(bridge.Worker, "finalize_shutdown", hang)
    monkeypatch.setattr("code_agent.fleet.worker._IDLE_SHUTDOWN_S", 2)
    ceiling = Ceiling("auto", "native", repos=[fleet.repo()[1]])
    async with asyncio.timeout(30), Worker(fleet.temporal | {"task_queue": "hanging"}, ceiling, grace=0):
        await asyncio.sleep(0.5)
    assert reached
