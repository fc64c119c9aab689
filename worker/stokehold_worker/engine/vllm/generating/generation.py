"""Generate jobs.

vLLM's serving layer prepares a conversation, and parses the answer when tools or reasoning are
in play. In every other case we read the engine's outputs ourselves, which spares each token a
response model and its JSON.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_worker.engine.interface import Context, Delta, Generation
from stokehold_worker.engine.vllm.call import Call, accepted
from stokehold_worker.engine.vllm.generating.answer import Answer
from stokehold_worker.engine.vllm.generating.chat import NoChatTemplate, prepare_chat
from stokehold_worker.engine.vllm.generating.labelling import Labeller
from stokehold_worker.engine.vllm.generating.sampling import check_sampling, sampling_fields
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.speech.recordings import silence
from stokehold_worker.engine.vllm.speech.transcription import transcribe


class Generator:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._only_transcribes = "generate" not in serving.tasks
        self._labeller = Labeller(serving)

    async def warm_up(self) -> None:
        prompt = "Hello" if self._serving.tokens.tokenizer else [0]
        input = silence() if self._only_transcribes else prompt
        await self.generate(GenerateRequest.parse(input, {"max_tokens": 2}), Context("warm-up"), None)

    async def has_chat_template(self) -> bool:
        params = GenerateParams()
        call = Call(self._serving, params, Context("warm-up"))
        with suppress(Exception):  # a template that refuses this conversation is one all the same
            try:
                await prepare_chat(call, params, [{"role": "user", "content": "Hello"}], reserved=1)
            except NoChatTemplate:
                return False
        return not self._only_transcribes

    async def generate(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None
    ) -> Generation:
        if request.params.transcription or self._only_transcribes:
            return await transcribe(self._serving, request, context, on_delta)
        if request.params.labels:
            return await self._labeller.choose(request, context, on_delta)
        call = _GenerateCall(self._serving, request, context, on_delta)
        run = call.chat if request.is_chat else call.complete
        try:
            with call.refusals():
                truncated = await run(request.input)
        except BaseException:
            await call.abort()
            raise
        return call.answer.result(truncated, call.decode)


class _GenerateCall(Call):
    def __init__(
        self,
        serving: Serving,
        request: GenerateRequest,
        context: Context,
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        super().__init__(serving, request.params, context)
        self.params: GenerateParams = request.params
        self.answer = Answer(request.params, on_delta)
        self._streams = on_delta is not None
        self._is_chat = request.is_chat
        self._outputs: AsyncGenerator[Any, None] | None = None

    def body(self, protocol: Any, fields: dict[str, Any]) -> Any:
        body = super().body(protocol, fields)
        body.stop = self.params.stop or []  # set afterwards, since newer request models refuse more than four
        return body

    async def complete(self, prompt: Any) -> bool:
        params, tokens = self.params, self.serving.tokens
        handler = self.serving.handlers.openai_serving_completion
        # The engine always writes a token. With max_tokens 0, the answer leaves it out.
        asked = 1 if params.max_tokens == 0 else params.max_tokens
        ids, truncated = await self.quick_ids(prompt, params, asked or 1)
        if not ids:
            fit = (tokens.fit, prompt, params, asked or 1)
            ids, truncated = await tokens.run(self.context.priority, len(prompt), *fit)
        if params.echoes:
            self.answer.echo = prompt if isinstance(prompt, str) else self.decode(prompt)
        defaults = handler.default_sampling_params
        most = get_max_tokens(tokens.limit, asked, len(ids), defaults, handler.override_max_tokens)
        # The real prompt is checked already, so the request model gets a stand-in.
        body = self.body(CompletionRequest, sampling_fields(params) | {"prompt": " ", "max_tokens": most})
        self.generate(tokens_input(ids, cache_salt=self.salt), body.to_sampling_params(most, defaults))
        await self._read_outputs()
        return truncated

    async def chat(self, conversation: Any) -> bool:
        chat = await prepare_chat(self, self.params, conversation, self.params.max_tokens or 1)

        async def rendered_already(body: Any) -> Any:
            return chat.rendered

        handler = self.through(self.serving.handlers.openai_serving_chat)
        handler.render_chat_request = rendered_already
        parser = handler.parser_cls
        uses_parser = parser is not None and bool(chat.body.tools or parser.reasoning_parser_cls)
        chat.body.stream = self._streams or not uses_parser
        response = await handler.create_chat_completion(chat.body)
        self.raise_failure()
        accepted(response)
        if not uses_parser:
            await self._read_outputs()
        elif self._streams:
            await self.read_stream(response, self.answer.add_parsed)
        else:
            for choice in response.choices:
                self.answer.add_parsed(choice.model_dump(exclude={"logprobs"}))
        return chat.truncated

    def generate(self, prompt: Any, sampling: Any, request_id: object = None, **options: Any) -> Any:
        """What a handler calls, in place of the engine's own. Nothing runs until the outputs are read."""
        check_sampling(sampling, self.serving)
        self.answer.alternatives = sampling.num_logprobs
        if sampling.logprob_token_ids:  # the chosen token may come on top of those
            self.answer.alternatives = len(sampling.logprob_token_ids) + 1
        if self.params.return_prompt_text:
            self.answer.prompt_text = prompt.get("prompt") or self.decode(prompt["prompt_token_ids"])
        self.answer.prompt_alternatives = sampling.prompt_logprobs
        sampling.output_kind = RequestOutputKind.DELTA if self._streams else RequestOutputKind.FINAL_ONLY
        if not self._is_chat and sampling.structured_outputs:
            options["reasoning_ended"] = True  # or a reasoning model's constraint waits for a "</think>"
        self._outputs = self.serving.llm.generate(prompt, sampling, self.context.id, **self.options(options))
        return self._recording(self._outputs)

    async def _read_outputs(self) -> None:
        assert self._outputs is not None
        record = self.answer.record
        async for output in self._outputs:
            record(output, with_text=True)

    async def _recording(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        try:
            async for output in outputs:
                self.answer.record(output, with_text=False)
                yield output
        except (Exception, asyncio.CancelledError) as error:
            self.failure = error
            if not self._streams:
                raise

    def decode(self, ids: list[int]) -> str:
        tokenizer = self.serving.tokens.tokenizer
        return tokenizer.decode(ids) if tokenizer else "".join(f"token_id:{token}" for token in ids)

    async def abort(self) -> None:
        if self._outputs is not None and not self.serving.llm.errored:
            await self._outputs.aclose()
            await self.serving.llm.abort(self.context.id)  # vLLM misses one cancelled while it is being added
