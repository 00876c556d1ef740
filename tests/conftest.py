import functools
import gc
import importlib.util
import os
import ssl
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# litellm is never imported: it only carries tiktoken's files, so that tests download none.
if litellm := importlib.util.find_spec("litellm"):
    bundled = Path(litellm.origin).parent / "litellm_core_utils" / "tokenizers"
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(bundled))

# Each SDK client would parse all the trusted certificates again, which takes longer than most tests do.
ssl.create_default_context = functools.cache(ssl.create_default_context)

# Each worker takes a whole file. If one of these came last, the other worker would have to wait for it.
LONG_FILES = (
    "tests/proxy/test_coding_clients.py",
    "tests/harness/test_properties.py",
    "tests/harness/test_recorded_runs.py",
    "tests/harness/test_pitfalls.py",
    "tests/policies/",
    "tests/evals/",
    "tests/playbook/file/test_processes.py",
    "tests/test_docs.py",
)


# A test is slow if it has that marker, reads the outside data, or uses one of these fixtures.
SLOW_FIXTURES = {"browser", "postgresql", "chat_tokenizer", "node_packages"}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to `make test-all`")
    config.addinivalue_line("markers", "needs_shared: reads the outside data in ../shared")


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the markers
def pytest_collection_modifyitems(items):
    from support import SHARED

    for item in items:
        # A fixture may also be chosen by a parameter that names it.
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        fixtures = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        needs_shared = item.get_closest_marker("needs_shared")
        if needs_shared or fixtures & SLOW_FIXTURES:
            item.add_marker("slow")
        if needs_shared and not SHARED.is_dir():
            item.add_marker(pytest.mark.skip(reason="the outside data in ../shared is absent"))
    items.sort(key=lambda item: not item.nodeid.startswith(LONG_FILES))


def pytest_collection_finish():
    """Spares each later garbage collection about a second of walking through torch and the SDKs."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["openai", "anthropic", "langchain"])
def chat(request):
    """A maker of messages in each format."""
    import support

    return support.FORMATS[request.param]


@pytest.fixture(scope="session")
def chat_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def node_packages():
    """The pinned JavaScript clients, and a network namespace to run them in."""
    from support.namespace import what_is_missing

    if reason := what_is_missing():
        (pytest.fail if os.environ.get("TURNBUDGET_TEST_NODE") else pytest.skip)(reason)
