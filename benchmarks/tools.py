"""How often the right tool survives when a pooled BFCL catalogue is cut to an allowance.

python benchmarks/tools.py QUERIES.jsonl ANSWERS.jsonl
"""

import argparse
import json
from pathlib import Path

from turnbudget import ContextBuilder
from turnbudget.policies import Auto


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def measure(queries: Path, answers: Path, allowance: int = 2000) -> dict[str, float]:
    cases = read(queries)
    right = {answer["id"]: set(answer["ground_truth"][0]) for answer in read(answers)}
    pool = {
        tool["name"]: {"type": "function", "function": tool} for case in cases for tool in case["function"]
    }
    builder = ContextBuilder(10**6, Auto(tool_allowance=allowance), counter="gpt-4o")
    held = sizes = 0
    for case in cases:
        built = builder.build_sync(case["question"][0], list(pool.values()), session=case["id"])
        held += right[case["id"]] <= {tool["function"]["name"] for tool in built.tools}
        sizes = max(sizes, built.ledger.tokens_after["tools"])
    return {
        "tools": len(pool),
        "tokens": built.ledger.tokens_before["tools"],
        "most tokens sent": sizes,
        "queries": len(cases),
        "right tool held": held / len(cases),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--allowance", type=int, default=2000)
    print(json.dumps(measure(**vars(parser.parse_args()))))
