"""Changing a running gateway's config, with callers who must not notice."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.partywall import config_text
from partywall.admin.service import open_admin
from partywall.config import Config
from tests.support.clients import admin, call, eventually

TEXT = "/v1/completions"


def write(server, text):
    """As a file that was finished a while ago, which a reload need not wait for."""
    server.config.write_text(text)
    os.utime(server.config, (1, 1))


def ask_for_a_reload(server, **options):
    return admin(server, "/reload", method="POST", headers={"x-partywall-console": "1"}, **options)


def try_to_reload(server, models, **settings):
    write(server, config_text(models, **settings))
    return ask_for_a_reload(server).json()


def reload(server, models, **settings):
    """Returns what changed."""
    result = try_to_reload(server, models, **settings)
    assert result["outcome"] == "applied", result
    return [change["change"] for change in result["changes"]]


def service_of(server):
    """What the commands use, without a process for each call."""
    return open_admin(server.data, Config.model_validate({}))


def listing(server):
    with service_of(server) as service:
        return service.models()


def offered(server):
    return [model["id"] for model in call(server, "/v1/models").json()["data"]]


def complete(server, model, key=0, **fields):
    return call(server, TEXT, {"model": model, "prompt": "a b", "max_tokens": 2, **fields}, key)


@contextmanager
def under_load(server, model, callers=3, pause=0.03):
    """No request may fail. Yields the replies so far, as a list that grows."""
    replies = []
    done = threading.Event()

    def keep_calling(caller):
        for number in itertools.count():
            salt = f"{caller} {number}"  # so that they reach every replica
            fields = {"stream": bool(number % 2), "max_tokens": 8, "ignore_eos": True}
            replies.append(complete(server, model, caller % 2, cache_salt=salt, **fields))
            if done.wait(pause):
                return

    with ThreadPoolExecutor(callers) as pool:
        calling = [pool.submit(keep_calling, caller) for caller in range(callers)]
        try:
            eventually(lambda: replies)
            yield replies
        finally:
            done.set()
    for one in calling:
        one.result()
    failed = [one.text for one in replies if not one.is_success or '"error":' in one.text]
    assert not failed, f"{len(failed)} of {len(replies)} failed: {set(failed)}"
