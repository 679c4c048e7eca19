"""What a hit on a prompt needs, by vLLM's own specs and rules. It uses nothing of the connector.

vLLM names the points at which a prompt is resumed: by the same prompt again, and by one that goes
on from it. They are one point unless the prompt ends on a block's end. A hit needs the blocks that
each group's manager would not skip there, without their padding, and with each head only once.
"""

from vllm.v1.core.kv_cache_coordinator import replay_boundaries
from vllm.v1.kv_cache_interface import MambaSpec


def layer_bytes(engine):
    """Each layer's bytes for a token, or for a state. The engine must have a single rank."""
    (rank,) = engine.ranks
    return {
        name: spec.unpadded_page_size_bytes / _units(spec)
        for group in rank.cache_config.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
    }


def needed_bytes(engine, prompt_tokens, bytes_by_layer):
    scheduler, total_bytes = engine.scheduler, 0
    points = replay_boundaries(prompt_tokens, engine.config.num_hash_lookahead_tokens)
    points = {tokens - tokens % scheduler.block_size for tokens in points}
    groups = engine.ranks[0].cache_config.kv_cache_groups
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    for group, manager in zip(groups, managers, strict=True):
        size = group.block_size
        blocks = {
            block
            for tokens in points
            for block in range(manager.get_num_skipped_tokens(tokens) // size, tokens // size)
        }
        for name, spec in group.kv_cache_specs.items() if group.prefix_cacheable else ():
            total_bytes += len(blocks) * bytes_by_layer[name] * _units(spec)
    return round(total_bytes)


def _units(spec):
    return 1 if isinstance(spec, MambaSpec) else spec.block_size
