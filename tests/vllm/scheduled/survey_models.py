"""Passes real models' KV caches through the connector at 1 and 8 ranks, without weights or a GPU.

FOLDER has a folder with a config.json for each model, and survey_families.py adds its own. This
prints the table of docs/internals/vllm-models.md. It fails if the connector fails on a model
without giving a reason, or if a model has a shape that kv_shapes.json lacks.
"""

import pretended_gpu  # noqa: F401  # isort: skip

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import re
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import recorded_shapes
from daemon import ROOT, Daemon
from survey_families import FAMILIES, write_family
from surveyed_engine import NotBuilt, survey
from vllm.model_executor.models import ModelRegistry

import kvloft

PAGE = ROOT / "docs" / "internals" / "vllm-models.md"
HEADER = "| Models | Layers | Tokens in a chunk | 1 and 8 ranks share | Result |"
# What vLLM says of a configuration that it cannot read, and how the table puts it.
KNOWN_REASONS = {
    r"has model type `(\w+)` but Transformers does not": r"it knows no model type `\1`",
    r"contains custom code": "it needs the checkpoint's own code",
    r"Model architectures \['(\w+)'\] are not supported": r"it knows no architecture `\1`",
}


@dataclass(frozen=True)
class Outcome:
    result: str
    shape: dict | None = None
    namespace: object = None


def outcome_of(folders, ranks, address):
    """Tries what a user would if vLLM declines, and then whether it declines any connector."""
    try:
        first = in_a_new_process(attempt, folders, ranks, address, {})
        if not first.result.startswith("vLLM"):
            return first
        if ranks > 1:
            options = {"enable_expert_parallel": True}
            if (split := in_a_new_process(attempt, folders, ranks, address, options)).shape:
                result = f"Passes, at {ranks} ranks with `--enable-expert-parallel`"
                return Outcome(result, split.shape, split.namespace)
        alone = in_a_new_process(attempt, folders, ranks, address, {"hides_connector": True})
    except EOFError:
        return Outcome("FAILS: the process died")
    if alone.shape is None:
        return first
    reason = first.result.partition(": ")[2]
    result = f"Its KV cache passes, but vLLM does not start it with this connector: {reason}"
    return Outcome(result, alone.shape, alone.namespace)


def attempt(folders, ranks, address, options):
    try:
        return Outcome("Passes", *survey(folders, ranks, address, **options))
    except NotBuilt as error:
        traceback.print_exc()
        return Outcome(f"vLLM cannot build it: {reason_of(error.__cause__)}")
    except kvloft.InvalidArgument as error:
        return Outcome(f"Refused: {error}")
    except Exception as error:
        traceback.print_exc()
        return Outcome(f"FAILS: {reason_of(error)}")


def reason_of(error):
    for pattern, reason in KNOWN_REASONS.items():
        if found := re.search(pattern, str(error)):
            return found.expand(reason)
    text = " ".join(str(error).split()) or type(error).__name__
    return text.rpartition("Value error, ")[2].partition(" [type=")[0].rstrip(".")[:200]


def in_a_new_process(function, *arguments):
    """A model's constructor leaves state behind in vLLM, and a fork saves importing it again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()


def import_model(folder):
    """Or vLLM would start a process to inspect it, in which no GPU is pretended."""
    for architecture in json.loads((folder / "config.json").read_text()).get("architectures", ()):
        entry = ModelRegistry.models.get(architecture)
        if hasattr(entry, "module_name"):
            model = getattr(importlib.import_module(entry.module_name), entry.class_name)
            ModelRegistry.register_model(architecture, model)
    gc.freeze()  # So that the collector in a fork leaves the parent's pages shared.


def survey_all(models):
    outcomes = {}
    with Daemon(memory="2GiB") as daemon:
        for name, folders in models.items():
            for folder in folders:
                import_model(folder)
            outcomes[name] = [
                outcome_of(folders, ranks, daemon.address) for ranks in recorded_shapes.RANKS
            ]
            print(f"{name}: {result_of(outcomes[name])}", file=sys.stderr, flush=True)
    return outcomes


def result_of(outcomes):
    results = [outcome.result for outcome in outcomes]
    if all(result.startswith(results[0]) for result in results):
        return results[-1]
    pairs = zip(("1 rank", "8 ranks"), results, strict=True)
    return ". ".join(f"At {ranks}: {result}" for ranks, result in pairs)


def table_of(outcomes):
    """Models whose other cells are equal share a row."""
    rows = {}
    for name, pair in outcomes.items():
        built = [each for each in pair if each.shape]
        layers = sorted(
            {recorded_shapes.kind_of(x) for each in built for x in each.shape["layers"]}
        )
        tokens = dict.fromkeys(str(each.namespace.chunk_tokens) for each in built)
        shared = (
            "" if len(built) < 2 else "Yes" if built[0].namespace == built[1].namespace else "No"
        )
        cells = ("; ".join(layers), " and ".join(tokens), shared, result_of(pair))
        rows.setdefault(cells, []).append(name)
    order = sorted(rows, key=lambda cells: (not cells[3].startswith("Passes"), not cells[0], cells))
    lines = [f"| {', '.join(rows[cells])} | {' | '.join(cells)} |" for cells in order]
    return "\n".join([HEADER, "|---|---|---|---|---|", *lines]) + "\n"


def distinct_shapes(outcomes):
    """Each under the name of the first model that has it."""
    shapes = {}
    for name, pair in outcomes.items():
        by_ranks = zip(recorded_shapes.RANKS, pair, strict=True)
        shape = {str(ranks): each.shape for ranks, each in by_ranks if each.shape}
        if shape and shape not in shapes.values():
            shapes[name] = shape
    return shapes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--update", action="store_true", help="rewrite the table and the shapes")
    arguments = parser.parse_args()
    configs = sorted(arguments.folder.glob("*/config.json"))
    if not configs:
        parser.error(f"no folder in {arguments.folder} has a config.json")
    models = {each.parent.name.replace("--", "/"): [each.parent.resolve()] for each in configs}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        models |= {name: write_family(name, Path(folder)) for name in FAMILIES}
        outcomes = survey_all(models)
    table, shapes = table_of(outcomes), distinct_shapes(outcomes)
    print(table, end="")
    if arguments.update:
        recorded_shapes.write(shapes)
        old_table = re.compile(rf"{re.escape(HEADER)}\n(\|.*\n)*")
        PAGE.write_text(old_table.sub(lambda _: table, PAGE.read_text()))
    if failed := [name for name, pair in outcomes.items() if "FAILS" in result_of(pair)]:
        sys.exit(f"the connector fails on {', '.join(failed)}")
    recorded = recorded_shapes.read().values()
    if new := [name for name, shape in shapes.items() if shape not in recorded]:
        sys.exit(f"no test makes a round trip with the shapes of {', '.join(new)}; use --update")


if __name__ == "__main__":
    main()
