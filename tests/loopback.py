"""A Chat Completions server on loopback, for driving the real SDKs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {
    "prompt_tokens": 90,
    "completion_tokens": 2,
    "total_tokens": 92,
    "prompt_tokens_details": {"cached_tokens": 64},
}
ANSWER = '{"city": "Oslo"}'


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        message = {"role": "assistant", "content": ANSWER}
        if body.get("tool_choice"):
            function = {"name": body["tools"][0]["function"]["name"], "arguments": ANSWER}
            message["tool_calls"] = [{"index": 0, "id": "c", "type": "function", "function": function}]
        base = {"id": "r", "model": "m", "created": 1, "object": "chat.completion"}
        if body.get("stream"):
            steps = [({**message, "content": ANSWER[:5]}, None), ({"content": ANSWER[5:]}, "stop")]
            chunks = [
                {**base, "choices": [{"index": 0, "delta": d, "finish_reason": end}]} for d, end in steps
            ]
            events = [*map(json.dumps, [*chunks, {**base, "choices": [], "usage": USAGE}]), "[DONE]"]
            kind, reply = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
        else:
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            kind, reply = "application/json", json.dumps({**base, "choices": [choice], "usage": USAGE})
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
