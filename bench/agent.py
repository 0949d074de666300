"""The loop's own cost: the time between a model's reply and its next request, with a tool that does little."""

import json
import statistics
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

from bench.harness import SANDBOX, Harness
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    turns, gaps, replied = harness.size(110, 20), list[float](), [0.0]

    class ModelHandler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            gaps.append((time.perf_counter() - replied[0]) * 1000)
            arguments = json.dumps({"command": f"seq {len(gaps)} {len(gaps) + 200}"})
            item: dict[str, object] = {"type": "function_call", "name": "Bash", "arguments": arguments}
            if len(gaps) > turns:
                item = {"type": "message", "role": "assistant", "content": "done"}
            body = f"data: {json.dumps({'type': 'response.completed', 'response': {'output': [item]}})}\n\n"
            replied[0] = time.perf_counter()
            self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with HTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        harness.run([SANDBOX, "run", "--base-url", f"http://127.0.0.1:{server.server_port}/v1", "count"])
        server.shutdown()
    early, late = statistics.median(gaps[5:16]), statistics.median(gaps[-16:-5])
    yield Row("the agent's loop and a Bash call, at turn 10", early, "the budget", 15, "ms", 1)
    yield Row(f"the same at turn {turns - 10}", late, "turn 10", early, "ms", 3)
