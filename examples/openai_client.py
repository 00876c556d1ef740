"""A wrapped `openai` client holds a conversation ten times its budget with a model on your machine.

pip install "transformers[serving]" torch
transformers serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_client.py [BASE_URL]
"""

import sys

from openai import OpenAI

from turnbudget import ContextBuilder

MODEL, BUDGET = "HuggingFaceTB/SmolLM2-135M-Instruct", 200
URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"

entries = []
builder = ContextBuilder(BUDGET, "auto", counter=MODEL, reserve=12, on_turn=entries.append)
client = builder.wrap(OpenAI(base_url=URL, api_key="none"), session="depot")

history = [{"role": "system", "content": "You keep the log of a depot. Answer briefly."}]
for day in range(1, 21):
    deliveries = (f"Van {van} brought {day * 7 + van} crates to bay {van + day % 4}." for van in range(1, 6))
    history.append({"role": "user", "content": f"Day {day}. {' '.join(deliveries)} Which day is it?"})
    request = {"model": MODEL, "messages": history, "max_tokens": 12, "temperature": 0}
    if day % 2:
        answer = client.chat.completions.create(**request).choices[0].message.content
    else:
        chunks = client.chat.completions.create(**request, stream=True)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    history.append({"role": "assistant", "content": answer})

    entry = entries[-1]
    whole, sent = (sum(lines.values()) - 12 for lines in (entry.tokens_before, entry.tokens_after))
    print(f"{whole:5} -> {sent} tokens, the server counted {entry.usage.input_tokens}: {answer!r}")
