import json
import re
import signal
import socket
import subprocess

import pytest

from harness.partywall import altered, partywall
from partywall.config import EmbeddedConfig
from partywall.engine import _native
from partywall.errors import SetupError
from partywall.runtimes.embedded.loading import load_model, this_host
from tests.support.clients import call, records, refusal, sdk
from tests.support.marks import briefly
from tests.support.tiny import CONFIG, write_tiny_model


def test_only_the_first_start_prints_a_key_and_its_curl_line_works(tiny_folder, tmp_path):
    with partywall(tiny_folder, tenants=(), data=tmp_path) as server:
        (line,) = re.findall(r"curl .*", server.output())
        reply = subprocess.check_output(f"{line} -s --noproxy '*'", shell=True)
        assert json.loads(reply)["object"] == "chat.completion"
    with partywall(tiny_folder, tenants=(), data=tmp_path) as server:
        assert "pw_" not in server.output()
        assert call(server, "/v1/models", key=re.search(r"pw_\w+", line)[0]).status_code == 200


def test_commands_know_of_a_server_as_soon_as_it_answers(tiny_folder):
    distant_store = altered(
        "import time\nfrom partywall.store.fleet import Fleet\n"
        "Fleet.report = lambda *all, report=Fleet.report: (time.sleep(3), report(*all))"
    )
    with partywall(tiny_folder, command=distant_store) as server:
        (model,) = records("model", "list", "--data", server.data)
    assert model["state"] == "serving"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_streams_finish(tiny_folder, ending):
    with partywall(tiny_folder) as server:
        stream = sdk(server).completions.create(
            model=server.model,
            prompt="a",
            max_tokens=3000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        server.process.send_signal(ending)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) in (0, 130)
        assert "Traceback" not in server.output()


def test_the_context_offered_is_what_the_pool_holds(tiny_folder):
    with partywall(tiny_folder, "--cache-mb", 1, env={"PARTYWALL_ISA": "portable"}) as server:
        (model,) = sdk(server).models.list()
        assert "on portable kernels" in server.output()
        assert model.max_model_len < CONFIG["max_position_embeddings"]
        body = {"prompt": [5] * (model.max_model_len - 1), "max_tokens": 1}
        assert call(server, "/v1/completions", body).status_code == 200


@pytest.mark.parametrize("weights", ["w8a8", "w8a8-reduced"])
def test_w8a8_without_vnni_names_the_faster_mode(tiny_folder, weights):
    if "avx2" not in [kernels.name for kernels in _native.supported_kernels()]:
        pytest.skip("this CPU has no AVX2")
    with partywall(tiny_folder, "--weights", weights, env={"PARTYWALL_ISA": "avx2"}) as server:
        assert ("w8a8-reduced prefill faster" in server.output()) == (weights == "w8a8")


def test_a_port_in_use(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("serve", tiny_folder, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cache-mb", 10**9], "not enough memory"),
        (["--cache-mb", 1, "--context", 8192], "raise --cache-mb"),
        (["--context", 9000], "8192 tokens"),
        (["--config", "missing.toml"], "cannot read missing.toml"),
        (["--data", "/dev/null"], "data folder"),
    ],
)
def test_settings_that_cannot_work(tiny_folder, flags, words):
    assert words in refusal("serve", tiny_folder, "--port", 0, *flags)


def test_a_kernel_set_that_the_cpu_lacks(tiny_folder):
    line = refusal("serve", tiny_folder, "--port", 0, env={"PARTYWALL_ISA": "vax"})
    assert "this CPU cannot run" in line


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1000])


def configure(**changes):
    return lambda file: file.write_text(json.dumps(CONFIG | changes))


DAMAGES = [
    ("model-1.safetensors", truncate, "model-1.safetensors is truncated"),
    ("model-1.safetensors", lambda file: file.unlink(), "model-1.safetensors"),
    ("tokenizer.json", truncate, "tokenizer.json"),
    ("config.json", truncate, "config.json"),
    ("config.json", lambda file: file.unlink(), "has no config.json"),
    ("config.json", configure(model_type="mamba"), "unsupported architecture"),
    ("config.json", configure(rope_scaling={"type": "dynamic"}), "unsupported rope_type"),
    ("config.json", configure(hidden_size=64), "config.json implies"),
    ("config.json", configure(num_hidden_layers=3), "lack the tensor"),
    ("config.json", configure(hidden_size=2**15, intermediate_size=2**20), "not enough memory"),
]


def damaged_model(folder, name, damage):
    damage(write_tiny_model(folder, shards=2) / name)
    return folder


@pytest.mark.parametrize(("name", "damage", "words"), DAMAGES)
def test_a_model_that_cannot_be_loaded(tmp_path, name, damage, words):
    config = EmbeddedConfig(source=str(damaged_model(tmp_path / "model", name, damage)))
    with pytest.raises(SetupError, match=words):
        load_model("m", config, this_host(), 0)


@pytest.mark.parametrize(("name", "damage", "words"), briefly(*DAMAGES))
def test_a_model_that_cannot_be_served(tmp_path, name, damage, words):
    assert words in refusal("serve", damaged_model(tmp_path / "model", name, damage), "--port", 0)


def test_a_model_that_is_nowhere():
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "there is no folder" in refusal("serve", "./nowhere", "--port", 0)
    assert "no/where" in refusal("serve", "no/where", "--port", 0, env=offline)
