"""FLAN-T5 reads 512 tokens. Wrapped, it goes on answering in a conversation longer than that."""

import json
import uuid
from importlib.resources import files

from turnbudget import ContextBuilder, read_ledger
from turnbudget.evals.flan_t5 import FlanT5

LEDGER = "out/ledger.jsonl"
QUESTIONS = [
    "What is the reference for Alder Lodge?",
    "How many minutes does the train take?",
    "What must we never serve?",
]

flan = FlanT5()
builder = ContextBuilder(budget=160, policy="retrieval", counter=flan.tokenizer, ledger=LEDGER)
session = uuid.uuid4().hex[:8]
model = builder.wrap(flan, session=session)

sample = json.loads((files("turnbudget") / "fixtures" / "conversation.json").read_text(encoding="utf-8"))
history = sample["messages"][:-1]
for question in QUESTIONS:
    history.append({"role": "user", "content": question})
    answer = model.invoke(history).text
    history.append({"role": "assistant", "content": answer})
    print(f"user:  {question}\nmodel: {answer}")

print(f"\nThe ledger, from {LEDGER}:")
for entry in read_ledger(LEDGER):
    if entry.session == session:
        sizes = f"{sum(entry.tokens_before.values())} -> {entry.tokens} of {entry.budget} tokens"
        reported = entry.usage and entry.usage.input_tokens
        print(f"turn {entry.turn}: {entry.outcome}, {sizes}, and the model counted {reported}")
        print(f"  kept    {' '.join(entry.selected)}\n  omitted {' '.join(entry.omitted)}")
print()
