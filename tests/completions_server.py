"""A stand-in for an OpenAI-compatible server, on loopback."""

import contextlib
import http.server
import json
import threading
import time


class Engine(http.server.ThreadingHTTPServer):
    """Computes one prompt at a time, and keeps every prefix of 16 tokens."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seconds_per_token, self.reports_hits, self.key = 0, True, None
        self.prompts, self.arrivals = [], []
        self._prefixes, self._lock = set(), threading.Lock()

    def prefill(self, prompt):
        self.arrivals.append(time.monotonic())
        with self._lock:
            prefixes = [tuple(prompt[:end]) for end in range(16, len(prompt) + 1, 16)]
            cached = 16 * sum(prefix in self._prefixes for prefix in prefixes)
            time.sleep((len(prompt) - cached) * self.seconds_per_token)
            self._prefixes.update(prefixes)
            self.prompts.append((len(prompt), cached))
        return cached


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, '{"error": "Unauthorized"}')
        return self.reply(200, json.dumps({"data": [{"id": "m", "max_model_len": 2049}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if len(request["prompt"]) == 13:
            return self.reply(400, '{"error": "unlucky"}')
        details = {"cached_tokens": self.server.prefill(request["prompt"])}
        usage = {"prompt_tokens_details": details if self.server.reports_hits else None}
        events = [{"choices": [{"text": "a"}]}, {"choices": [], "usage": usage}]
        return self.reply(200, "".join(f"data: {json.dumps(each)}\n\n" for each in events))


@contextlib.contextmanager
def running_engine():
    with Engine() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
