"""Backend sampling: top-k runs on the GPU, so that full rows of logits never reach the host."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from simonlm.engine.backend import TOP_CANDIDATES, SequenceInput, TopCandidates
from simonlm.engine.llama.library import binding


class BackendSamplers:
    """A top-k sampler chain for each slot. llama.cpp aborts if a chain is attached twice."""

    def __init__(self, params: Any, slots: int) -> None:
        self._llama = llama = binding()
        self._chains = {slot: self._new_chain() for slot in range(slots)}
        self._configs = (llama.llama_sampler_seq_config * slots)(
            *((slot, ctypes.cast(chain, ctypes.c_void_p)) for slot, chain in self._chains.items())
        )
        params.samplers, params.n_samplers = self._configs, slots
        # The compute graph holds this many chains for every slot, whether used or not.
        params.n_outputs_max_per_seq = 1
        self._get_logits = _getter("llama_get_sampled_logits_ith", ctypes.c_float)
        self._get_ids = _getter("llama_get_sampled_candidates_ith", ctypes.c_int32)

    def configure(self, handle: Any, inputs: Iterable[SequenceInput]) -> None:
        """Attach or detach a slot's chain only when its need changes, as that takes about 10 ms."""
        for seq in inputs:
            if seq.n_outputs and seq.candidates_only != (seq.slot in self._chains):
                chain = self._new_chain() if seq.candidates_only else None
                self._llama.llama_set_sampler(handle, seq.slot, chain)
                if chain:
                    self._chains[seq.slot] = chain
                else:
                    self._llama.llama_sampler_free(self._chains.pop(seq.slot))

    def candidates(self, handle: Any, index: int) -> TopCandidates | None:
        """The candidates for the batch's token at `index`, or None if the backend gave none.

        Call only after `llama_synchronize`. They are valid until the next decode.
        """
        ids, scores = self._get_ids(handle, index), self._get_logits(handle, index)
        if not (ids and scores):
            return None
        return TopCandidates(np.frombuffer(ids[0], np.int32), np.frombuffer(scores[0], np.float32))

    def free(self) -> None:
        """Call only after `llama_free`."""
        while self._chains:
            self._llama.llama_sampler_free(self._chains.popitem()[1])

    def _new_chain(self) -> Any:
        llama = self._llama
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(TOP_CANDIDATES))
        return chain


def _getter(name: str, element: Any) -> Any:
    """These calls keep the GIL. Otherwise each could lose it, while the GPU waits for a batch."""
    result = ctypes.POINTER(element * TOP_CANDIDATES)
    prototype = ctypes.PYFUNCTYPE(result, ctypes.c_void_p, ctypes.c_int32)
    return prototype((name, binding().llama_cpp._lib))
