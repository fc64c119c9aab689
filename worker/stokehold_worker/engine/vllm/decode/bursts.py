"""vLLM's model runner, which also takes the later steps of a burst."""

from functools import cached_property
from typing import Any

import torch
import xgrammar
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from stokehold_worker.engine.vllm.decode.grammars import Grammars
from stokehold_worker.engine.vllm.decode.scheduler import Burst


class BurstRunner(GPUModelRunner):
    execute_model_state: Any
    bursts = 0  # taken so far
    _burst: Burst | None = None

    def prepare_inputs(self, step: Any, shape: Any) -> Any:
        self._burst, self._shape = (step if isinstance(step, Burst) else None), shape
        if self._burst:
            self._began = self._mark_time()
        return super().prepare_inputs(step, shape)

    @torch.inference_mode()
    def sample_tokens(self, grammar: Any) -> Any:
        """vLLM has run the model for a burst's first step. Only a grammar makes the rest wait for the GPU."""
        burst, state = self._burst, self.execute_model_state
        if burst is None or state is None:
            return super().sample_tokens(grammar)
        self.execute_model_state = None
        batch = state.input_batch
        grammars = Grammars(burst, batch.req_ids, self._bitmask) if burst.matchers else None
        samples = [self._sample(state.hidden_states, batch, grammars)]
        for _ in range(burst.steps - 1):
            tokens = samples[-1].sampled_token_ids[:, 0]
            copying = grammars and (tokens.to("cpu", non_blocking=True), self._mark_time())
            self._advance(batch, tokens)
            hidden_states = self._forward(batch, state.slot_mappings_by_layer)
            if grammars and copying:
                on_host, copied = copying
                copied.synchronize()
                grammars.accept(on_host.tolist())
            samples.append(self._sample(hidden_states, batch, grammars))
        self.bursts += 1

        places = {name: place for place, name in enumerate(batch.req_ids)}
        output, joined = ModelRunnerOutput(batch.req_ids, places), _joined(samples)
        span, streams = (self._began, self._mark_time()), (self.main_stream, self.output_copy_stream)
        return _TimedOutput(burst, span, output, joined, joined.num_sampled, *streams)

    @cached_property
    def _bitmask(self) -> Any:
        """Pinned, which saves a copy. It is filled again only once the GPU has sampled with it."""
        return xgrammar.allocate_token_bitmask(self.max_num_reqs, self.vocab_size).pin_memory()

    def _sample(self, hidden_states: Any, batch: Any, grammars: Grammars | None) -> Any:
        sample, sampled, rejected = self.sample(hidden_states, batch, grammars and grammars.masks())
        self.postprocess_sampled(
            batch.idx_mapping, sample.sampled_token_ids, sampled, rejected, batch.query_start_loc
        )
        return sample

    def _advance(self, batch: Any, tokens: Any) -> None:
        """Makes the batch that of the next step, which has the same requests, each one token further."""
        buffers, computed = self.input_buffers, self.req_states.num_computed_tokens.gpu
        batch.input_ids[: batch.num_reqs] = tokens
        prepare_pos_seq_lens(
            batch.idx_mapping, batch.query_start_loc, computed, buffers.positions, buffers.seq_lens
        )
        batch.seq_lens_cpu_upper_bound[: batch.num_reqs] += 1

    def _forward(self, batch: Any, slots_by_layer: Any) -> Any:
        tokens, mode = batch.num_tokens_after_padding, self._shape.cg_mode
        # The riders have all their blocks already. `slots_by_layer` are views of what this call fills.
        slots = self.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, tokens
        )
        tables = [table[: batch.num_reqs_after_padding] for table in self.block_tables.input_block_tables]
        attention = self.model_state.prepare_attn(
            batch, mode, tables, slots, self.attn_groups, self.kv_cache_config
        )
        if mode == CUDAGraphMode.FULL:
            return self.cudagraph_manager.run_fullgraph(self._shape)
        with set_forward_context(attention, self.vllm_config, num_tokens=tokens, slot_mapping=slots_by_layer):
            return self.model(
                input_ids=batch.input_ids,
                positions=batch.positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )

    def _mark_time(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.main_stream)
        return event


class _TimedOutput(AsyncOutput):
    def __init__(self, burst: Burst, span: tuple[Any, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._burst, self._span = burst, span

    def get_output(self) -> Any:
        output = super().get_output()
        began, ended = self._span
        self._burst.gpu_seconds = began.elapsed_time(ended) / 1000
        return output


def _joined(samples: list[Any]) -> Any:
    """Several tokens for each request, in the form that vLLM has for accepted drafts."""
    tokens = torch.cat([sample.sampled_token_ids for sample in samples], dim=1)
    requests, steps = tokens.shape
    logprobs = None
    if samples[0].logprobs_tensors is not None:
        fields = zip(*(sample.logprobs_tensors[:3] for sample in samples), strict=True)
        by_request = [torch.stack(field, dim=1).flatten(0, 1) for field in fields]
        logprobs = LogprobsTensors(*by_request, list(range(0, (requests + 1) * steps, steps)))
    return SamplerOutput(tokens, logprobs, num_nans=None, num_sampled=samples[0].num_sampled * steps)
