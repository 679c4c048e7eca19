"""What a router makes of vLLM's KV events, by the rules that llm-d's indexer follows."""

from collections import Counter

from vllm.distributed.kv_events import AllBlocksCleared, BlockStored

import kvloft

PREFIX_KINDS = ("full_attention", "mla_attention")


class Router:
    """Knows a block by all the tokens up to its end, which it has from the events alone."""

    def __init__(self):
        self._references = Counter()  # By hash, medium and group.
        self._tokens = {}  # By hash, for as long as the block is somewhere.

    def hear(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self._references.clear()
                self._tokens.clear()
            elif isinstance(event, BlockStored):
                self._store(event)
            else:
                self._remove(event)
        return self

    def _store(self, event):
        if event.kv_cache_spec_kind not in PREFIX_KINDS:
            return
        assert len(event.token_ids) == event.block_size * len(event.block_hashes)
        parent = event.parent_block_hash
        if parent is not None and parent not in self._tokens:
            assert event.medium == "GPU", "a router drops a block whose parent it does not know"
            return
        tokens = self._tokens.get(parent, ())
        for index, block in enumerate(event.block_hashes):
            tokens += tuple(event.token_ids[index * event.block_size :][: event.block_size])
            self._tokens[block] = tokens
            place = block, event.medium, event.group_idx
            assert event.medium == "GPU" or place not in self._references, "it was stored twice"
            self._references[place] += 1

    def _remove(self, event):
        self._references -= Counter(
            (block, event.medium, event.group_idx) for block in event.block_hashes
        )
        for block in set(event.block_hashes) - {block for block, _, _ in self._references}:
            self._tokens.pop(block, None)

    def prefixes(self, medium):
        """The tokens up to the end of each block in this medium."""
        return {self._tokens[block] for block, where, _ in self._references if where == medium}


def held_prefixes(source, prompts, chunk_tokens, block_tokens):
    """`Router.prefixes` of these prompts by medium, as a client or a cache lists them."""
    keys = {"CPU": set(), "STORAGE": set()}
    with source.watch(list_held=True) as watch:
        while not watch.ready:
            for event in watch.read():
                (set.update if event.kind == "stored" else set.difference_update)(
                    keys[event.medium], event.keys
                )
    return {
        medium: {
            tuple(tokens[: position * chunk_tokens + end])
            for tokens in prompts
            for position, key in enumerate(kvloft.chain_keys(tokens, chunk_tokens))
            if key in held
            for end in range(block_tokens, chunk_tokens + 1, block_tokens)
        }
        for medium, held in keys.items()
    }
