"""RequestPlanner turns a job into an engine's requests, and refuses what the engine cannot take."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from partywall.engine.sampling_params import SamplingParams
from partywall.engine.schema_sandbox import TOO_HEAVY, is_safe_to_compile
from partywall.errors import RequestError
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.histories import with_one_opening
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.job import (
    Chat,
    CheckTime,
    Generation,
    Job,
    Prompt,
    output_format_of,
    param_of,
)
from partywall.runtimes.lengths import (
    MOST_LOGPROBS,
    check_token_ids,
    completion_budget,
    is_far_short,
    token_ids_in,
    too_long,
)
from partywall.runtimes.output_format import OutputFormat
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.runtimes.upstream.admission import AdmittedEngine
from partywall.runtimes.upstream.described_tools import without_tools
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd
from partywall.runtimes.upstream.engines.engine_adapter import EXTRAS
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.token_counter import TokenCounter

_MOST_UNTRIED_REFERENCES = 64


class RequestPlanner:
    def __init__(self, counter: TokenCounter, executor: TenantExecutor) -> None:
        self._counter = counter
        self._executor = executor

    async def requests_for(
        self, job: Job, engine: AdmittedEngine, context: int
    ) -> list[ChoiceRequest]:
        """Raises RequestError for a prompt that does not fit."""
        generation = job.generation
        _refuse_what_it_lacks(engine, generation)
        sampling = await self._sampling_for(engine, generation.sampling)
        room = context - (sampling.max_tokens or context)
        requests: list[ChoiceRequest] = []
        for prompt in generation.prompts:
            wanted = output_format_of(prompt)
            described = wanted if wanted.tools and not engine.findings.takes_tools else None
            prompt = _as_it_takes(engine, prompt)
            estimate = self._counter.estimate(prompt, engine.findings.template_tokens, room)
            # A prefill worker's count is checked at once, against ours.
            estimate = None if engine.instance.prefill else estimate
            scorer = engine.scorer
            traced = scorer is not None and job.check is not CheckTime.NEVER
            # An estimate is too rough to say which band it is in.
            if scorer and estimate and not (traced or scorer.trusts(estimate // 2, estimate * 2)):
                estimate = None
            tokens = estimate or await self._count(job, engine, context, prompt)
            traced |= scorer is not None and not scorer.trusts(tokens, tokens)
            budget = completion_budget(tokens, sampling, context, param_of(prompt))
            stream = _is_streamed(job, engine, traced=traced)
            if not stream and sampling.top_logprobs is not None:
                # It is read whole, so the engine must stop just past the limit.
                each = generation.choice_count * (1 + sampling.top_logprobs)
                budget = min(budget, MOST_LOGPROBS // each + 1)
            for choice in range(generation.n):
                request = ChoiceRequest(
                    prompt=prompt,
                    sampling=sampling,
                    max_tokens=budget,
                    stream=stream,
                    choice=choice,
                    index=len(requests),
                    prompt_tokens=tokens,
                    described_tools=described,
                    traced=traced,
                    text_format=generation.text_format,
                )
                requests.append(request)
        return requests

    async def _sampling_for(self, engine: AdmittedEngine, asked: SamplingParams) -> SamplingParams:
        instance = engine.instance
        defaults = self._counter.defaults or instance.facts.sampling_defaults
        sampling = asked.filled_from(defaults) if defaults else asked
        if sampling.stop and instance.adapter.stops_only_at_text:
            special = await self._counter.special_tokens_among(instance, sampling.stop)
            return replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *special))
        return sampling

    async def count_only(self, job: Job, engine: AdmittedEngine) -> int:
        """It need not fit, though megabytes are refused."""
        (prompt,) = job.generation.prompts
        longest = engine.findings.context
        prompt = _as_it_takes(engine, prompt)
        return await self._counter.count(engine.instance, prompt, longest, job.tenant, job.domain)

    async def _count(self, job: Job, engine: AdmittedEngine, context: int, prompt: Prompt) -> int:
        if isinstance(prompt, list):
            _check_ids(prompt, engine, "prompt")
        if not prompt:
            return 0
        tokens = await self._counter.count(engine.instance, prompt, context, job.tenant, job.domain)
        longest = engine.instance.facts.longest_prompt
        if longest and longest < tokens < context:
            count = f"a prompt may have only {longest}, and this one has {tokens}"
            raise too_long(context, count, param_of(prompt))
        return tokens

    async def require_whole_prompt(
        self, job: Job, engine: AdmittedEngine, context: int, end: ChoiceEnd
    ) -> None:
        read = end.usage.prompt_tokens
        if is_far_short(read, end.request.prompt_tokens):
            # That figure may have been only an estimate.
            tokens = await self._count(job, engine, context, end.request.prompt)
            if is_far_short(read, tokens):
                raise EngineError(f"it read only {read} tokens of {tokens}")

    async def refuse_what_engines_cannot_take(self, job: Job) -> None:
        sampling = job.generation.sampling
        if sampling.echo:
            message = "`echo` is not supported by this model."
            raise RequestError(message, param="echo", code="unsupported_parameter")
        if sampling.max_tokens == 0:
            message = "`max_tokens` must be at least 1 for this model."
            raise RequestError(message, param="max_tokens")
        if wanted := job.generation.output_format:
            await self._executor.run(job.tenant, partial(_refuse_what_may_kill_an_engine, wanted))


def _as_it_takes(engine: AdmittedEngine, prompt: Prompt) -> Prompt:
    if not isinstance(prompt, Chat):
        return prompt
    keeps = engine.findings.takes_developer
    messages = with_one_opening(prompt.messages, ["system"] if keeps else ["system", "developer"])
    is_same = messages is prompt.messages and not (keeps and prompt.has_developer)
    chat = prompt if is_same else replace(prompt, messages=messages, keeps_developer=keeps)
    return chat if engine.findings.takes_tools else without_tools(chat)


def _is_streamed(job: Job, engine: AdmittedEngine, *, traced: bool) -> bool:
    """If it can be, even for a caller who wants it whole: that shows the work if they leave."""
    if job.is_live:
        return True
    needs_logprobs = traced or job.generation.sampling.top_logprobs is not None
    return engine.instance.adapter.streams_every_logprob or not needs_logprobs


def _refuse_what_it_lacks(engine: AdmittedEngine, generation: Generation) -> None:
    adapter = engine.instance.adapter
    sampling = generation.sampling
    wanted = generation.output_format
    for name in EXTRAS.keys() - adapter.extras.keys():
        if getattr(sampling, name) != EXTRAS[name]:
            message = f"This model's engine has no `{name}`; leave it out."
            raise RequestError(message, param=name, code="unsupported_parameter")
    if wanted.pattern and adapter.fields_for_pattern(wanted.pattern) is None:
        message = f"This model's engine cannot follow a {wanted.pattern.kind}; give a grammar."
        raise RequestError(message, param=wanted.param, code="unsupported_parameter")
    for param, tokens in token_ids_in(sampling).items():
        if tokens:
            _check_ids(tokens, engine, param)


def _check_ids(tokens: Collection[int], engine: AdmittedEngine, param: str) -> None:
    if tokens and engine.findings.vocabulary is None:
        message = f"Token ids in `{param}` are not supported: this model's vocabulary is not known."
        raise RequestError(message, param=param, code="unsupported_parameter")
    check_token_ids(tokens, engine.findings.vocabulary or 0, param)


def _refuse_what_may_kill_an_engine(wanted: OutputFormat) -> None:
    """A long chain of `$ref`s overflows a grammar compiler's stack, so ours tries it first."""
    lark = lark_for(wanted, ReplyStyle(), Thinking.NEVER)
    doubtful = lark.count('"$ref"') > _MOST_UNTRIED_REFERENCES or "patternProperties" in lark
    is_own = bool(wanted.pattern)
    if (doubtful or is_own) and not is_safe_to_compile(lark, is_doubtful=is_own):
        raise unenforceable(wanted, TOO_HEAVY)
