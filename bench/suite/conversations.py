"""Users who take turns at an OpenAI-compatible server, each prompt longer than the last."""

from __future__ import annotations

import concurrent.futures
import http.client
import json
import random
import time
from dataclasses import dataclass

from suite.processes import Failure

USERS, TURNS = 6, 5
FIRST_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 272, 64, 8


@dataclass(frozen=True)
class Answer:
    ttft_s: float  # From when the request was due.
    prompt_tokens: int
    cached_tokens: int


def prompts(seed: int) -> list[list[int]]:
    """Each user's first turn, then each one's second, and so on. Two seeds share no prefix."""
    generator = random.Random(seed)
    lengths = [FIRST_TOKENS + turn * TURN_TOKENS for turn in range(TURNS)]
    talks = [generator.choices(range(1000, 30000), k=lengths[-1]) for _ in range(USERS)]
    return [talk[:length] for length in lengths for talk in talks]


def ask(port: int, prompt: list[int], due: float) -> Answer:
    time.sleep(max(due - time.monotonic(), 0))
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    ttft_s, event = 0.0, {}
    try:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        for line in connection.getresponse():
            if line.startswith((b"data: {", b"{")):
                ttft_s = ttft_s or time.monotonic() - due
                event = json.loads(line.removeprefix(b"data: "))
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"a request failed: {error}") from None
    finally:
        connection.close()
    usage = event.get("usage") or {}
    if usage.get("completion_tokens") != ANSWER_TOKENS:
        raise Failure(f"a request ended with {event}")
    details = usage.get("prompt_tokens_details") or {}
    return Answer(ttft_s, usage["prompt_tokens"], details.get("cached_tokens", 0))


def throughput(port: int, seed: int) -> float:
    """Requests a second, when two are always under way."""
    began = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(2) as senders:
        answers = list(senders.map(lambda prompt: ask(port, prompt, began), prompts(seed)))
    return len(answers) / (time.monotonic() - began)


def play(port: int, seed: int, rate: float) -> list[Answer]:
    """At an even pace, whether or not earlier requests have been answered."""
    began = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(USERS * TURNS) as senders:
        requests = enumerate(prompts(seed))
        return list(senders.map(lambda each: ask(port, each[1], began + each[0] / rate), requests))
