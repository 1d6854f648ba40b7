"""Catalog knows a gateway's models by name, and makes a parsed request into a job.

A job's domain is derived here and nowhere else, always under the authenticated tenant's secret.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from partywall.errors import RequestError
from partywall.gateway.apis.api_adapter import ModelCard
from partywall.gateway.apis.request_body import RequestBody
from partywall.gateway.exchange import Exchange
from partywall.gateway.tenant_cache import Caller
from partywall.isolation.domain import Domain, derive_domain, era_of, passing_domain
from partywall.lifecycle.deployment import Deployment, RoutedJob, deployment_of
from partywall.lifecycle.served_model import ServedModel
from partywall.money import FREE, Price
from partywall.runtimes.job import Generation, Job
from partywall.store.tenant_store import Tenant

_USES = {
    "generate": "generates text: use /v1/chat/completions",
    "embed": "makes embeddings: use /v1/embeddings",
    "rank": "ranks documents: use /v1/rerank",
}


class Catalog:
    def __init__(self, models: Mapping[str, ServedModel], prices: Mapping[str, Price]) -> None:
        self.prices = prices
        self.models = dict(models)  # with those that a reload has removed

    def served(self) -> list[ServedModel]:
        return [model for model in self.models.values() if model.deployments]

    def route(
        self, exchange: Exchange, caller: Caller, body: RequestBody, generation: Generation
    ) -> Job:
        """Raises RequestError unless the caller may use the model, and it is serving."""
        request = exchange.request
        model = self._find(caller, body.model_name(request.path_params))
        role = caller.probe.role if caller.probe else model.role
        if role not in model.deployments:
            raise _no_such_model(model.name)
        task = model.deployments[role].task
        if task != (generation.pooling.task if generation.pooling else "generate"):
            message = f"The model {model.name!r} {_USES[task]}."
            raise RequestError(message, param="model", code="wrong_task")
        if not caller.probe:
            model.require_serving(role)
        return RoutedJob(
            id=exchange.request_id,
            domain=_domain_for(caller.tenant, model, body),
            model=model.name,
            role=role,
            generation=generation,
            affinity=request.headers.get("x-session-affinity") or body.prompt_cache_key,
            probe=caller.probe,
            key_id=caller.key_id,
            price=self.prices.get(model.name, FREE),
            deployment=model.deployments[role],
        )

    def deployment_of(self, job: Job) -> Deployment:
        return deployment_of(job)

    def cards(self, caller: Caller, name: str | None = None) -> list[ModelCard]:
        """Of the named model, or else of all that the caller may use."""
        if name is not None:
            return [self._card(self._find(caller, name))]
        return [self._card(model) for model in self.served() if caller.may_use(model.name)]

    def _card(self, model: ServedModel) -> ModelCard:
        deployment = model.deployments[model.role]
        context = deployment.runtime.status().context
        config = model.deployments["primary"].config
        run_shape = config.run_shape if config else None
        return ModelCard(model.name, context, model.created, deployment.task, run_shape=run_shape)

    def _find(self, caller: Caller, name: str) -> ServedModel:
        # Another tenant's model is not even known to exist.
        model = self.models.get(name)
        if not (model and model.deployments and caller.may_use(name)):
            raise _no_such_model(name)
        return model


def _no_such_model(name: str) -> RequestError:
    message = f"There is no model {name[:200]!r}. /v1/models lists those that you can use."
    return RequestError(message, status=404, param="model", code="model_not_found")


def _domain_for(tenant: Tenant, model: ServedModel, body: RequestBody) -> Domain:
    if tenant.cache == "off" or (tenant.cache == "user" and not body.end_user):
        return passing_domain(tenant.name)
    user = body.end_user if tenant.cache == "user" else None
    derive = _derive_once if user is None and body.cache_salt is None else _derive
    return derive(tenant.name, tenant.cache_secret, model.settings.epoch, body.cache_salt, user)


def _derive(tenant: str, secret: bytes, epoch: int, salt: str | None, user: str | None) -> Domain:
    domain = derive_domain(tenant, secret + str(epoch or "").encode(), salt, user)
    return replace(domain, era=era_of(secret))


# Only for a tenant's whole domain: a caller's own salts could push the others' out.
_derive_once = lru_cache(maxsize=2**14)(_derive)
