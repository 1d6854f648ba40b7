"""Body has the sampling fields, which every API's request for a completion takes."""

from pydantic import Field

from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError
from partywall.gateway.apis.fields import MOST_CHOICES, Bias, Penalty, Stops
from partywall.gateway.apis.request_body import RequestBody
from partywall.runtimes.job import Generation, Prompt, output_format_of


class Body(RequestBody):
    """The base of every request for a completion."""

    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # vLLM's clients send -1 for "all"
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=2)
    logit_bias: Bias = Field(default_factory=dict, max_length=1024, fail_fast=True)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False

    def make_generation(
        self,
        prompts: list[Prompt],
        max_tokens: int | None,
        top_logprobs: int | None = None,
        *,
        n: int = 1,
        echo: bool = False,
    ) -> Generation:
        """With the sampling fields that every API has."""
        if len(prompts) * n > MOST_CHOICES:
            message = f"A request may have {MOST_CHOICES} choices, counting `n` for each prompt."
            raise RequestError(message, param="prompt")
        if self.ignore_eos and any(map(output_format_of, prompts)):
            message = "`ignore_eos` cannot go with tools or a schema, whose replies must end."
            raise RequestError(message, param="ignore_eos")
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
            echo=echo,
        )
        return Generation(prompts, n, sampling, self.stream)
