"""A LangChain agent reads more than its budget holds, and then recalls a part that was cut.

The model is scripted, so no key is needed. To use a real one, give its name as the argument.
"""

import sys

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from turnbudget import ContextBuilder
from turnbudget.integrations.langchain import BudgetMiddleware


def read_log(day: int) -> str:
    """The server's log for one day."""
    return "\n".join(f"day {day}, {hour}:00: served {100 * day + hour} requests" for hour in range(24))


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


calls = [*(("read_log", {"day": day}) for day in range(1, 8)), ("recall", {"handle": "m2"})]
steps = [AIMessage("", tool_calls=[{"id": f"c{i}", "name": n, "args": a}]) for i, (n, a) in enumerate(calls)]
model = sys.argv[1] if sys.argv[1:] else Scripted(messages=iter([*steps, "Traffic rose each day."]))

entries = []
builder = ContextBuilder(budget=1500, policy="auto", recall=True, on_turn=entries.append)
agent = create_agent(model, [read_log], middleware=[BudgetMiddleware(builder)])
task = "Read the logs of days 1 to 7. How did traffic change?"
state = agent.invoke({"messages": [("user", task)]}, {"configurable": {"thread_id": "week"}})

for entry in entries:
    print(
        f"turn {entry.turn}: {sum(entry.tokens_before.values())} -> {entry.tokens} of {entry.budget} tokens"
    )
print(f"{state['messages'][-1].text} The history still has all {len(state['messages'])} messages.")
