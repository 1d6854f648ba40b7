"""Lifts a quarantine, once every running gateway has probed the model and found nothing."""

import time

from partywall.errors import SetupError
from partywall.store.store import Store


def restore(store: Store, model: str) -> str | None:
    """Blocks for as long as the probes take. Returns why it refuses, if it does."""
    if not store.models.settings(model).quarantined:
        raise SetupError(f"{model} is not quarantined")
    if not store.fleet.views_of(model):
        raise SetupError(f"no running server has {model}, so it cannot be probed; start one first")
    asked = set(store.fleet.views_of(model))
    token, tested = store.models.ask_for_retest(model), store.models.settings(model)
    while True:
        views = store.fleet.views_of(model)
        if gone := asked - views.keys():
            raise SetupError(f"{gone.pop()} stopped while it was probing {model}; try again")
        answers = {
            g: r["retest"] for g, r in views.items() if (r["retest"] or {}).get("token") == token
        }
        for gateway, answer in answers.items():
            if answer["problem"]:
                return f"on {gateway}, {answer['problem']}"
        if asked <= answers.keys():
            store.models.restore(model, tested)
            return None
        if store.models.settings(model).retest != token:
            raise SetupError(f"another restore of {model} has taken over")
        time.sleep(0.2)
