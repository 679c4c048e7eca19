"""What the audit costs, as a share of the prefill that earns one audit.

Each round takes the CPU time, of all of the engine's threads, of a prefill, of a hit, and of the
same hit with an audit. docs/internals/vllm-connector.md has the result.

    PYTHONPATH=tests build/vllm/bin/python tests/vllm/bench_audit.py
"""

import conftest  # noqa: F401  # isort: skip

import statistics
import time

import audited_engines as engines
from audited_engines import CHUNK_TOKENS
from daemon import Daemon

from kvloft.vllm import _audit

ROUNDS = 15
PROMPT_TOKENS = 16 * CHUNK_TOKENS + 1
_choose = _audit.Audit.choose


def switch_audits(on):
    _audit.Audit.choose = _choose if on else lambda *_: True


def cpu_seconds(engine, prompt):
    engine.forget()
    began = engine.call(time.process_time)
    engine.ask(prompt, max_tokens=1)
    return engine.call(time.process_time) - began


def main():
    text, shares = engines.prose(), []
    earning_tokens = CHUNK_TOKENS / _audit._SHARE_OF_PREFILL
    with (
        Daemon(memory="1GiB") as daemon,
        engines.start_real_model(daemon, engines.audit_every_hit) as engine,
    ):
        for number in range(ROUNDS):
            prompt = text[number * PROMPT_TOKENS :][:PROMPT_TOKENS]
            engine.call(switch_audits, False)
            prefill_s, hit_s = cpu_seconds(engine, prompt), cpu_seconds(engine, prompt)
            engine.call(switch_audits, True)
            audit_s = cpu_seconds(engine, prompt) - hit_s
            shares.append(100 * audit_s / (prefill_s / PROMPT_TOKENS * earning_tokens))
        assert len(engine.call(engines.differences)) == ROUNDS
    print(
        f"The audit costs {statistics.median(shares):.2f}% of prefill "
        f"({min(shares):.2f} to {max(shares):.2f} in {ROUNDS} rounds)"
    )


if __name__ == "__main__":
    main()
