"""A forked engine whose weights a test can update, also between the steps of a request."""

import functools
import inspect
import time

import forked_engine
import vllm
from safetensors.torch import load_file
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvloft.vllm import _hidden_weights


def start_engine(model, daemon, **options):
    """The result has the public methods of `_Engine` below."""
    return forked_engine.ForkedEngine(model, daemon, {"restore": "always"}, _prepare, **options)


def _prepare():
    forked_engine._Engine = _Engine


def _load_norms(model, folder):
    """On the CPU a linear layer has no parameter left to load into, since oneDNN has packed it."""
    weights = load_file(f"{folder}/model.safetensors")
    model.load_weights((name, each) for name, each in weights.items() if "layernorm" in name)


def _load_norms_in_worker(worker, folder):
    _load_norms(worker.model_runner.model, folder)


def _write_norms(worker, folder):
    weights = load_file(f"{folder}/model.safetensors")
    for name, parameter in worker.model_runner.model.named_parameters():
        if "layernorm" in name:
            parameter.data.copy_(weights[name])


def _digest(worker, read_back):
    watch = get_kv_transfer_group()._worker._watch
    for module in worker.model_runner.model.modules():
        if read_back and (linear := getattr(module, "cpu_linear", None)):
            handler = inspect.getclosurevars(linear).nonlocals.get("handler")
            if handler is not None:
                vars(handler).pop(_hidden_weights._HASH, None)
    watch.invalidate()
    return watch.digest()


class _Engine(forked_engine._Engine):
    def update(self, how, folder):
        if how == "reload_weights":
            self._llm.collective_rpc(how, kwargs={"weights_path": str(folder)})
        elif how == "apply_model":
            self._llm.collective_rpc(how, args=(functools.partial(_load_norms, folder=folder),))
        else:
            function = {"load_weights": _load_norms_in_worker, "directly": _write_norms}[how]
            self._llm.collective_rpc(function, args=(folder,))

    def ask_across_an_update(self, tokens, computed_tokens, folder):
        """Reloads the weights once the request has computed so many tokens, and finishes it."""
        sampling = vllm.SamplingParams(max_tokens=80, ignore_eos=True, temperature=0)
        self._engine.add_request(str(next(self._ids)), {"prompt_token_ids": tokens}, sampling)
        while not any(r.num_computed_tokens >= computed_tokens for r in self._scheduler.running):
            self._engine.step()
        self.update("reload_weights", folder)
        outputs = []
        while self._engine.has_unfinished_requests() or self._scheduler.has_requests():
            outputs += self._engine.step()
            time.sleep(0)
        return tokens + list(outputs[-1].outputs[0].token_ids)

    def reset(self, reset_connector=False):
        assert self._llm.reset_prefix_cache(reset_connector=reset_connector)

    def sleep_and_wake(self):
        self._llm.sleep(level=1)
        self._llm.wake_up()

    def pause_and_resume(self):
        core = self._engine.engine_core.engine_core
        core.pause_scheduler(mode="abort", clear_cache=True)
        core.resume_scheduler()

    def digests(self, read_back=False):
        """With `read_back`, as if the model had been loaded before kvloft was imported."""
        return self._llm.collective_rpc(_digest, args=(read_back,))
