"""The clients' examples: one against a real model server, and one against the loopback server."""

import os
import runpy
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from loopback import Reply, provider_server
from support import ROOT


@pytest.fixture
def served(tmp_path, chat_tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, root = Path(sys.executable).with_name("transformers"), f"http://127.0.0.1:{port}"
    line = [program, "serve", chat_tokenizer.name_or_path, "--host", "127.0.0.1", "--port", str(port)]
    with (tmp_path / "log").open("w") as log:
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen([*line, "--dtype", "float32"], stdout=log, stderr=log, env=environment)
    try:
        deadline = time.monotonic() + 400
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{root}/health").is_success:
                    break
            time.sleep(0.3)
        else:
            pytest.fail(f"the server did not start:\n{(tmp_path / 'log').read_text()}")
        yield f"{root}/v1"
    finally:
        server.kill()
        server.wait()


def test_a_real_server_counts_what_the_ledger_counts_at_ten_times_the_budget(served, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", served])
    entries = runpy.run_path(str(ROOT / "examples" / "openai_client.py"))["entries"]
    assert sum(entries[-1].tokens_before.values()) >= 10 * entries[-1].budget
    for entry in entries:
        assert entry.exact and entry.tokens <= entry.budget
        assert entry.usage.input_tokens == entry.tokens - entry.tokens_after["reserve"]


def test_the_anthropic_example_outgrows_its_budget(monkeypatch, capsys):
    steps = [Reply(calls=[("read_log", {"day": day})], thinking="Next.") for day in range(1, 9)]
    with provider_server([*steps, "The cold room lost power."]) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        last = runpy.run_path(str(ROOT / "examples" / "anthropic_client.py"))["entries"][-1]
    assert last.turn == 9 and last.tokens <= last.budget < sum(last.tokens_before.values())
    assert "cold room lost power" in str(server.requests[-1]) and not server.breaches
    assert "The cold room lost power." in capsys.readouterr().out
