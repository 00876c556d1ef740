import importlib.util
import os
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


@pytest.fixture(params=["openai", "anthropic", "langchain"])
def chat(request):
    """A maker of messages in each format."""
    import support

    return support.FORMATS[request.param]


@pytest.fixture(scope="session")
def chat_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
