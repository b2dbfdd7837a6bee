"""A stand-in for OpenAI, Anthropic, Gemini and S3: the least that their clients accept."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "Blue."
MESSAGE = {"role": "assistant", "content": ANSWER}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
JSON_BY_ENDING = {
    "/messages": {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "small",
        "content": [{"type": "text", "text": ANSWER}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    },
    "/responses": {"id": "1", "created_at": 1, "model": "small", "output": []},
    "/payments": {"paid": True},
    "/embeddings": {"data": [{"index": 0, "embedding": [0.5]}]},
    ":generateContent": {
        "candidates": [{"content": {"parts": [{"text": ANSWER}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2},
    },
}


def chat_completion(request):
    """It calls a tool if it is offered one and has not yet."""
    message = MESSAGE
    if request.get("tools") and request["messages"][-1]["role"] != "tool":
        message = {"role": "assistant", "tool_calls": [TOOL_CALL]}
    choice = {"index": 0, "finish_reason": "stop", "message": message, "delta": message}
    header = {"id": "1", "object": "chat.completion", "created": 1, "model": "small"}
    return header | {"choices": [choice]}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.connections += 1
        super().handle()

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.slots_held.append(self.server.count_slots())
        status, media_type, text = self._reply_to(self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Connection", "close")  # so that no thread outlives its request
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = answer

    def _reply_to(self, path, body):
        if path.endswith("/chat/completions"):
            reply = json.dumps(chat_completion(request := json.loads(body)))
            if request.get("stream"):
                return 200, "text/event-stream", f"data: {reply}\n\ndata: [DONE]\n\n"
            return 200, "application/json", reply
        for ending, reply in JSON_BY_ENDING.items():
            if path.endswith(ending):
                return 200, "application/json", json.dumps(reply)
        if path.startswith("/busy"):
            return 503, "application/xml", "<Error><Code>SlowDown</Code></Error>"
        if path.startswith("/reports"):
            return 200, "application/xml", "<Result/>"
        return 404, "text/plain", path

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.connections = 0
        self.count_slots = lambda: None
        self.slots_held = []  # what `count_slots` said as each request arrived


@contextmanager
def running_provider():
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01]).start()
        try:
            yield provider
        finally:
            provider.shutdown()
