"""Taking each row's best tokens on the GPU, so that the rest never cross to the host."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from simonlm.engine.backend import TOP_CANDIDATES, SequenceInput, TopCandidates
from simonlm.engine.llama.library import binding, c_function


class BackendSamplers:
    """A top-k chain for each slot of one context. Attaching a chain a second time aborts."""

    def __init__(self, params: Any, slots: int) -> None:
        self._llama = llama = binding()
        self._chains = {slot: self._new_chain() for slot in range(slots)}
        self._configs = (llama.llama_sampler_seq_config * slots)(
            *((slot, ctypes.cast(chain, ctypes.c_void_p)) for slot, chain in self._chains.items())
        )
        params.samplers, params.n_samplers = self._configs, slots
        # The graph holds this many chains for every slot, used or not.
        params.n_outputs_max_per_seq = 1
        ith = ctypes.c_void_p, ctypes.c_int32
        self._scores = c_function("llama_get_sampled_logits_ith", ctypes.c_void_p, *ith)
        self._ids = c_function("llama_get_sampled_candidates_ith", ctypes.c_void_p, *ith)

    def arrange(self, handle: Any, runs: Iterable[SequenceInput]) -> None:
        """A change costs a GPU some 20 ms, so a slot stays as its last run left it."""
        for run in runs:
            if run.outputs and run.candidates_only != (run.slot in self._chains):
                chain = self._new_chain() if run.candidates_only else None
                self._llama.llama_set_sampler(handle, run.slot, chain)
                if chain:
                    self._chains[run.slot] = chain
                else:
                    self._llama.llama_sampler_free(self._chains.pop(run.slot))

    def read(self, handle: Any, index: int) -> TopCandidates | None:
        """For the token at that place in the batch. None if the device couldn't make one."""
        ids, scores = self._ids(handle, index), self._scores(handle, index)
        if not (ids and scores):
            return None
        return TopCandidates(
            np.frombuffer(ctypes.string_at(ids, 4 * TOP_CANDIDATES), np.int32),
            np.frombuffer(ctypes.string_at(scores, 4 * TOP_CANDIDATES), np.float32),
        )

    def free(self) -> None:
        """After the context."""
        while self._chains:
            self._llama.llama_sampler_free(self._chains.popitem()[1])

    def _new_chain(self) -> Any:
        llama = self._llama
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(TOP_CANDIDATES))
        return chain
