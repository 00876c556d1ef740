"""`recall` as a tool of an MCP server. The client runs it, so its call and result are in the history."""

from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from starlette.applications import Starlette

from turnbudget.harness.errors import StoreUnavailable
from turnbudget.harness.model_tools.tools import ModelTools
from turnbudget.harness.runtime.threads import in_thread
from turnbudget.harness.wrap.hook import Hook
from turnbudget.proxy.options import Options
from turnbudget.proxy.references import BLANK, session_named_by

PATH = "/mcp"
UNKNOWN = "Error: the reference is not the one in this tool's description. If it is, do not try again."
ENDED = "Error: this conversation is no longer stored. Do not try again."


def recall_app(hook: Hook, options: Options) -> Starlette:
    async def recall(reference: str, handle: str = "", query: str = "", page: int = 1) -> str:
        if not (key := session_named_by(reference.strip(), options)):
            return UNKNOWN
        try:
            if not (await in_thread(hook.store.load, key)).turn:
                return ENDED
            return await (await hook.tools_for(key)).recall(handle, query, page)
        except StoreUnavailable:
            return "Error: the store is out of reach for now."

    # The SDK sets up logging for the whole process, and below this level httpx would log each URL.
    server = MCPServer("turnbudget", log_level="WARNING")
    server.add_tool(
        recall,
        description=f'{ModelTools.recall.__doc__} Always give the reference "{BLANK}".',
        annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
        structured_output=False,
    )
    return server.streamable_http_app(
        streamable_http_path=PATH,
        json_response=True,
        stateless_http=True,  # so that any worker can answer
        # `Guard` has checked the host already, and knows which names are allowed.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
