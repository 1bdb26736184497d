import errno
import os
import signal
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from milepost import hardware
from milepost.cli import app
from milepost.config import ModelConfig, RolloutConfig
from milepost.engines.http import loading, serve
from milepost.engines.http.client import HttpEngine
from milepost.engines.http.serve import ServerSettings, serve_inherited
from tests.engines.http.served import DEADLINE_S, TOKEN, bits, run
from tests.support.models import generate, load_decoder, make_engine, request


def test_the_command_serves_until_it_is_stopped(tiny):
    flags = "--port 0 --device cpu --precision fp32 --max-running-requests 3 --kv-cache-tokens 640"
    command = [sys.executable, "-m", "milepost", "serve", tiny, *flags.split()]
    environment = os.environ | {"MILEPOST_TOKEN": ""}
    asked = request([5, 6, 7], top_p=0.9)

    async def use(url, token):
        client = HttpEngine(url, token)
        try:
            return await client.info(), await client.generate(asked)
        finally:
            await client.close()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            token, _, url = [server.stdout.readline().split()[-1] for _ in range(3)]
            assert url.startswith("http://127.0.0.1:")
            info, reply = run(use(url, token))
            server.send_signal(signal.SIGTERM)
            assert server.wait(DEADLINE_S) == 0
        finally:
            server.kill()
    assert (info.version, info.max_running_requests, info.cache_tokens) == (0, 3, 640)
    assert bits(reply) == bits(generate(make_engine(load_decoder(tiny)), [asked])[0])


@pytest.fixture
def refusal(tiny, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    # A server that wrongly starts would never return.
    monkeypatch.setattr(serve, "serving", lambda *_: pytest.fail("The server started."))

    def refusal(*flags, model=tiny):
        result = CliRunner().invoke(app, ["serve", str(model), "--port", "0", *map(str, flags)])
        assert result.exit_code == 2
        (line,) = result.stderr.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", 70000),
        ("--device", "tpu"),
        ("--precision", "fp6"),
        ("--max-context-tokens", 513),
        ("--max-running-requests", 0),
        ("--kv-cache-tokens", 100),
        ("--kv-cache-tokens", 10**13),
        ("--kv-on-update", "drop"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(refusal, flag, value):
    assert flag in refusal(flag, value)


def test_a_busy_port_is_found_before_the_model_is_opened(refusal, tmp_path):
    assert "cannot use" in refusal(model=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("--port", taken.getsockname()[1], model=tmp_path)


def test_an_inherited_server_that_cannot_start_exits_with_a_plain_message(tiny, monkeypatch):
    def start(token=TOKEN):
        settings = ServerSettings(model=ModelConfig(path=str(tiny)), rollout=RolloutConfig())
        monkeypatch.setenv("MILEPOST_TOKEN", token)
        serve_inherited(socket.create_server(("127.0.0.1", 0)).detach(), settings.model_dump_json())

    def run_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "NativeEngine", run_out_of_memory)
    for arguments, complaint in [({"token": ""}, "MILEPOST_TOKEN"), ({}, "memory")]:
        with pytest.raises(SystemExit, match=complaint):
            start(**arguments)


def test_an_inherited_server_starts_though_its_log_is_on_a_full_disk(tiny, monkeypatch):
    def announce_and_return(settings, listener, token, announce):
        with listener:
            announce("Serving")
        served.append(settings)

    def fail(text):
        raise OSError(errno.ENOSPC, "No space left on device")

    served, settings = [], ServerSettings(model=ModelConfig(path=str(tiny)), rollout=RolloutConfig())
    monkeypatch.setattr(serve, "serve", announce_and_return)
    with redirect_stdout(SimpleNamespace(write=fail)):
        serve_inherited(socket.create_server(("127.0.0.1", 0)).detach(), settings.model_dump_json())
    assert served == [settings]


def test_the_default_cache_on_a_cpu_is_modest(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 2**40)
    config = ModelConfig(path=str(tiny), device="cpu", precision="fp32")
    model = loading.ServedModel(config, RolloutConfig(max_running_requests=10**6))
    assert (
        model.engine.cache_tokens * loading.cache_bytes_per_token(model.architecture, torch.float32) == 2**31
    )
