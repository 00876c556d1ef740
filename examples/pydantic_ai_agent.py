"""A pydantic-ai agent reads more than its budget holds, and then recalls a part that was cut.

The model is scripted, so no key is needed. To use a real one, give its name as the argument.
"""

import sys

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from turnbudget import ContextBuilder
from turnbudget.integrations.pydantic_ai import BudgetCapability


def read_log(day: int) -> str:
    """The server's log for one day."""
    return "\n".join(f"day {day}, {hour}:00: served {100 * day + hour} requests" for hour in range(24))


calls = [*(("read_log", {"day": day}) for day in range(1, 8)), ("recall", {"handle": "m2"})]
steps = iter([*(ToolCallPart(*call) for call in calls), TextPart("Traffic rose each day.")])
model = sys.argv[1] if sys.argv[1:] else FunctionModel(lambda messages, info: ModelResponse([next(steps)]))

entries = []
builder = ContextBuilder(budget=1500, policy="auto", recall=True, on_turn=entries.append)
agent = Agent(model, tools=[read_log], capabilities=[BudgetCapability(builder)])
result = agent.run_sync("Read the logs of days 1 to 7. How did traffic change?", conversation_id="week")

for entry in entries:
    print(
        f"turn {entry.turn}: {sum(entry.tokens_before.values())} -> {entry.tokens} of {entry.budget} tokens"
    )
print(f"{result.output} The history still has all {len(result.all_messages())} messages.")
