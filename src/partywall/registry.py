"""The four things that can be added without touching the request path, one line for each.

Each is named as "module:object" and imported when it is first needed, so that this module depends
on nothing. docs/architecture.md has an example of each kind.
"""

# In the order in which their routes are matched.
APIS = [
    "partywall.gateway.apis.openai:API",
    "partywall.gateway.apis.anthropic:API",
    "partywall.gateway.apis.workers_ai:API",
]

# Upstream engines, by the name that `runtime` has in partywall.toml.
ENGINES = {
    "sglang": "partywall.runtimes.upstream.engines.sglang:Sglang",
    "vllm": "partywall.runtimes.upstream.engines.vllm:Vllm",
    "llamacpp": "partywall.runtimes.upstream.engines.llamacpp:LlamaCpp",
}

# By the `model_type` in a checkpoint's config.json. Each class has its architecture's name.
MODEL_FAMILIES = {
    "gemma3": "partywall.engine.families.gemma3:Gemma3ForConditionalGeneration",
    "gemma3_text": "partywall.engine.families.gemma3:Gemma3ForCausalLM",
    "gemma4": "partywall.engine.families.gemma4:Gemma4ForConditionalGeneration",
    "gemma4_text": "partywall.engine.families.gemma4:Gemma4ForCausalLM",
    "gemma4_unified": "partywall.engine.families.gemma4:Gemma4UnifiedForConditionalGeneration",
    "gemma4_unified_text": "partywall.engine.families.gemma4:Gemma4UnifiedForCausalLM",
    "glm4_moe_lite": "partywall.engine.families.glm4_moe_lite:Glm4MoeLiteForCausalLM",
    "granite": "partywall.engine.families.granite:GraniteForCausalLM",
    "granitemoe": "partywall.engine.families.granite:GraniteMoeForCausalLM",
    "granitemoehybrid": "partywall.engine.families.granite:GraniteMoeHybridForCausalLM",
    "granitemoeshared": "partywall.engine.families.granite:GraniteMoeSharedForCausalLM",
    "llama": "partywall.engine.families.llama:LlamaForCausalLM",
    "ministral": "partywall.engine.families.mistral:MinistralForCausalLM",
    "mistral": "partywall.engine.families.mistral:MistralForCausalLM",
    "qwen2": "partywall.engine.families.qwen:Qwen2ForCausalLM",
    "qwen3": "partywall.engine.families.qwen:Qwen3ForCausalLM",
    "qwen3_5": "partywall.engine.families.qwen3_5:Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "partywall.engine.families.qwen3_5:Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "partywall.engine.families.qwen3_5:Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "partywall.engine.families.qwen3_5:Qwen3_5ForCausalLM",
    "qwen3_moe": "partywall.engine.families.qwen:Qwen3MoeForCausalLM",
    "smollm3": "partywall.engine.families.smollm3:SmolLM3ForCausalLM",
}

# In the order in which an audit runs them.
PROBES = [
    "partywall.audit.probes.shared_cache:SharedCacheProbe",
    "partywall.audit.probes.residue:ResidueProbe",
    "partywall.audit.probes.influence:InfluenceProbe",
    "partywall.audit.probes.crosstalk:CrosstalkProbe",
    "partywall.audit.probes.response_cache:ResponseCacheProbe",
    "partywall.audit.probes.error_echo:ErrorEchoProbe",
    "partywall.audit.probes.stored:StoredProbe",
    # After the others that are on by default, since it may use up the budget.
    "partywall.audit.probes.length:LengthProbe",
    "partywall.audit.probes.own_server:StatusRoutesProbe",
    "partywall.audit.probes.own_server:DuplicateIdsProbe",
    "partywall.audit.probes.own_server:PressureProbe",
]
