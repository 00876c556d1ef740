"""A wrapped `openai` client holds a conversation ten times its budget with a model on your machine.

pip install "transformers[serving]" torch
transformers serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_client.py [BASE_URL]
"""

import sys

from openai import OpenAI

from turnbudget import ContextBuilder

MODEL, BUDGET, REPLY = "HuggingFaceTB/SmolLM2-135M-Instruct", 180, 12
URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"

entries = []
builder = ContextBuilder(BUDGET, "auto", counter=MODEL, reserve=REPLY, on_turn=entries.append)
client = builder.wrap(OpenAI(base_url=URL, api_key="none"), session="depot")

history = [{"role": "user", "content": "Keep the log of our depot, and answer briefly."}]
for day in range(1, 7):
    for van in range(1, 16):
        history.append(
            {"role": "user", "content": f"On day {day}, van {van} brought {day * 7 + van} crates."}
        )
    history.append({"role": "user", "content": "How many crates did the last van bring?"})
    request = {"model": MODEL, "messages": history, "max_tokens": REPLY, "temperature": 0}
    if day % 2:
        answer = client.chat.completions.create(**request).choices[0].message.content
    else:
        chunks = client.chat.completions.create(**request, stream=True)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    history.append({"role": "assistant", "content": answer})

    entry = entries[-1]
    whole, sent = (sum(lines.values()) - REPLY for lines in (entry.tokens_before, entry.tokens_after))
    print(f"{whole:5} -> {sent} tokens, the server counted {entry.usage.input_tokens}: {answer!r}")
