"""An OpenAI Agents SDK agent reads more than its budget holds, and then recalls a part that was cut.

The model is scripted, so no key is needed. To use a real one, give its name as the argument.
"""

import sys

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from turnbudget import ContextBuilder
from turnbudget.integrations.openai_agents import BudgetModel


@function_tool
def read_log(day: int) -> str:
    """The server's log for one day."""
    return "\n".join(f"day {day}, {hour}:00: served {100 * day + hour} requests" for hour in range(24))


calls = [*(("read_log", {"day": day}) for day in range(1, 8)), ("recall", {"handle": "m2"})]
steps = [[function_call(*call, call_id=f"c{i}")] for i, call in enumerate(calls)]
inner = (
    sys.argv[1] if sys.argv[1:] else ScriptedModel([*steps, [assistant_message("Traffic rose each day.")]])
)

entries = []
builder = ContextBuilder(budget=1500, policy="auto", recall=True, on_turn=entries.append)
model = BudgetModel(builder, inner, session="week")
agent = Agent("analyst", model=model, tools=[read_log, *model.tools])
task = "Read the logs of days 1 to 7. How did traffic change?"
result = Runner.run_sync(agent, task, run_config=RunConfig(tracing_disabled=True))

for entry in entries:
    print(
        f"turn {entry.turn}: {sum(entry.tokens_before.values())} -> {entry.tokens} of {entry.budget} tokens"
    )
print(f"{result.final_output} The history still has all {len(result.to_input_list())} messages.")
