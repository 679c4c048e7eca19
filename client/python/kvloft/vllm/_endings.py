"""Tells how a request's answer ended, as far as vLLM's scheduler can know.

Tool calls are parsed, and stop strings found, in the API server. The scheduler sees only tokens. So
it knows a tool call only where the tokenizer has a token that closes one.
"""

from __future__ import annotations

import re
from typing import Any

from vllm.v1.request import RequestStatus

from kvloft._lookup import Ending

# Such as </tool_call> of Qwen and GLM, <|tool_calls_section_end|> of Kimi, <|call|> of gpt-oss and
# <|eom_id|> of Llama 3.
_CLOSES_A_CALL = re.compile(
    r"</.*(tool|function)_calls?>|<.*tool.calls?.(section.)?end.>"
    r"|<tool_call\|>|<end_function_call>|<\|call\|>|<\|eom_id\|>"
)
_LAST_TOKENS = 4  # White space and the end of the turn may follow the call.


class Endings:
    def __init__(self, tokenizer: Any) -> None:
        vocabulary: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        self._call_ends = {each for name, each in vocabulary.items() if _CLOSES_A_CALL.match(name)}

    def of(self, request: Any) -> Ending | None:
        if request.sampling_params is None:
            return None
        if request.status == RequestStatus.FINISHED_STOPPED:
            is_call = not self._call_ends.isdisjoint(request.output_token_ids[-_LAST_TOKENS:])
            return "tool_call" if is_call else "stop"
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return "length"
        # The API server also aborts a request whose answer has reached a stop string.
        may_have_stopped = request.sampling_params.stop and request.num_output_tokens
        is_aborted = request.status == RequestStatus.FINISHED_ABORTED
        return "abort" if is_aborted and not may_have_stopped else None
