"""Each check of an embedded encoder, on a sound one and then with its fault planted."""

import time

import numpy as np
import pytest

from harness.partywall import gateway
from partywall.audit.encoders import ENCODER_PROBES
from partywall.errors import SetupError
from partywall.lab.fault_list import FAULTS
from tests.support.clients import eventually
from tests.support.encoders import PASSAGES, embed, rerank, watched
from tests.support.marks import briefly
from tests.support.reloading import reload, try_to_reload


def swapped_rows(run):
    return lambda inputs, pooling: run(inputs, pooling=pooling)[::-1]


def unwiped_scratch(run):
    """A trace of the batch before, too small for anything but exact arithmetic to show."""
    earlier = [0]

    def faulty(inputs, pooling):
        rows = run(inputs, pooling=pooling)
        earlier.append(rows[-1])
        return (rows + 1e-4 * earlier.pop(0)).astype(np.float32)

    return faulty


def shared_cache(run):
    seen = set()

    def faulty(inputs, pooling):
        tokens = {tuple(one.tokens) for one in inputs if len(one.tokens) > 100}
        time.sleep(0.03 * bool(tokens - seen))  # as long as a large model would take
        seen.update(tokens)
        return run(inputs, pooling=pooling)

    return faulty


def unread_end(run):
    def faulty(inputs, pooling):
        cut = [one._make(part[:400] for part in one) for one in inputs]
        return run(cut, pooling=pooling)

    return faulty


def plant(scene, fault):
    model = scene.runtime.loaded.model
    model.run = fault(model.run)
    return lambda: delattr(model, "run")


def ask(scene, task):
    return embed(scene, PASSAGES) if task == "embed" else rerank(scene)


@pytest.mark.parametrize("task", briefly("embed", "rank"))
def test_the_sentinel_clears_a_sound_encoder(tiny_encoders, tmp_path, task):
    with watched(tmp_path, {"source": tiny_encoders[task], "replay": 1}) as scene:
        scene.send_the_sentinel(*ENCODER_PROBES)
        eventually(lambda: {name for name, _ in scene.verdicts()} == set(ENCODER_PROBES))
        verdicts = scene.verdicts()
        # No status route is open, and load can spoil the control of a test of timing.
        assert {name for name, one in verdicts if one != "no_leak_found"} <= {
            "status-routes",
            "shared-cache",
        }
        assert scene.detectors() == []
        assert scene.checks["matched"] > 0


@pytest.mark.parametrize(
    ("fault", "probe", "task"),
    briefly(
        (swapped_rows, "crosstalk", "rank"),
        (unwiped_scratch, "influence", "embed"),
        (shared_cache, "shared-cache", "embed"),
        (swapped_rows, "crosstalk", "embed"),
        (unwiped_scratch, "influence", "rank"),
        (unwiped_scratch, "length", "embed"),
        count=2,
    ),
)
def test_the_sentinel_finds_a_fault_in_the_engine(tiny_encoders, tmp_path, fault, probe, task):
    with watched(tmp_path, {"source": tiny_encoders[task], "replay": 0}) as scene:
        plant(scene, fault)
        scene.send_the_sentinel(probe)
        assert eventually(scene.detectors) == [probe]
        assert ask(scene, task).json()["error"]["code"] == "model_unavailable"


def test_the_sentinel_doubts_an_engine_that_leaves_an_input_unread(tiny_encoders, tmp_path):
    with watched(tmp_path, {"source": tiny_encoders["embed"], "replay": 0}) as scene:
        plant(scene, unread_end)
        scene.send_the_sentinel("length")
        assert eventually(scene.verdicts) == {("length", "inconclusive")}


@pytest.mark.parametrize("name", briefly("echoing-error", "open-status", "routed-by-callers-id"))
def test_the_sentinel_finds_a_fault_in_the_gateway(tiny_encoders, tmp_path, name):
    fault = FAULTS[name]()
    with watched(tmp_path, {"source": tiny_encoders["embed"], "replay": 0}, fault) as scene:
        scene.send_the_sentinel(fault.shown_by)
        assert eventually(scene.detectors) == [fault.shown_by]
        assert embed(scene, "a").status_code == 503


@pytest.mark.parametrize(("replay", "status"), briefly(("hold", 503), (1, 200)))
def test_replay_quarantines_and_only_a_mended_encoder_is_restored(
    tiny_encoders, tmp_path, replay, status
):
    with watched(tmp_path, {"source": tiny_encoders["embed"], "replay": replay}) as scene:
        assert embed(scene, PASSAGES).is_success
        eventually(lambda: scene.checks["matched"])
        mend = plant(scene, swapped_rows)
        assert embed(scene, PASSAGES).status_code == status
        assert eventually(scene.detectors) == ["replay"]
        assert not scene.server.admin.restore_model("m")["restored"]
        mend()
        assert scene.server.admin.restore_model("m")["restored"]
        eventually(lambda: embed(scene, PASSAGES).is_success)


def test_an_overflow_fails_only_its_own_request(tiny_encoders, tmp_path):
    def overflows(run):
        def faulty(inputs, pooling):
            rows = run(inputs, pooling=pooling)
            rows[[len(one.tokens) == 5 for one in inputs]] = np.nan
            return rows

        return faulty

    with watched(tmp_path, {"source": tiny_encoders["embed"]}) as scene:
        plant(scene, overflows)
        assert "overflowed on `input[1]`" in embed(scene, ["a", "abc"]).json()["error"]["message"]
        assert embed(scene, "a", key=1).is_success


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "rank"}, "can only embed; remove task"),
        ({"context": 513}, "more than m has: 512 tokens"),
        ({"run_shape": "chat"}, "remove run_shape"),
        ({"fallback": {"runtime": "vllm", "urls": ["http://127.0.0.1:1"]}}, "fallback is generate"),
    ],
)
def test_settings_that_an_encoder_cannot_have(tiny_encoders, tmp_path, settings, words):
    table = {"source": tiny_encoders["embed"], **settings}
    with pytest.raises(SetupError, match=words), watched(tmp_path, table):
        pass


def test_a_reload_replaces_an_encoder_and_a_generator_needs_its_price(tiny_encoders, tiny_folder):
    models = {"m": {"source": tiny_encoders["embed"], "price": {"input": "1"}}}
    with gateway(models, tenants=()) as server:
        assert "/v1/embeddings" in server.output()
        server.keys = [next(one for one in server.output().split() if one.startswith("pw_"))]
        models["m"]["source"] = tiny_folder
        assert "its price should be like" in try_to_reload(server, models)["cause"]
        assert embed(server, "a").is_success
        models["m"]["source"] = tiny_encoders["rank"]
        assert reload(server, models) == ["gave m a new runtime, for its source"]
        assert rerank(server).is_success
