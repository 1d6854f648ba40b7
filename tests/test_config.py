import pytest

from partywall.config import read_config
from partywall.errors import SetupError

SAMPLE = '[models."@acme/é"]\nsource = "./weights"\nshared_prompts = ["prompts/a.txt"]\n'
ENGINE = "[models.a]\nruntime = 'vllm'\nurls = ['http://a']\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "partywall.toml").write_bytes(text.encode(encoding))
        return read_config(path)

    return read


def test_paths_are_relative_to_the_file(read, tmp_path):
    model = read(SAMPLE).models["@acme/é"]
    assert model.source == str(tmp_path / "weights")
    assert model.shared_prompts == [tmp_path / "prompts/a.txt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(SAMPLE.replace("\n", "\r\n"), encoding) == read(SAMPLE)


def test_a_legacy_encoding_is_named(read):
    with pytest.raises(SetupError, match="line 1: this is not UTF-8"):
        read(SAMPLE, "latin-1")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models.a]\nsorce = 'x'", "models.a.sorce: unknown key; did you mean source?"),
        ("[model.a]", "model: unknown key; did you mean models?"),
        ("[models.a]\ncontext = '8k'", "models.a.context: input should be a valid integer"),
        ("[models.a]\nshared_prompts = 'a.txt'", "models.a.shared_prompts: input should be a list"),
        ("[models.llama-3.1]", "needs quotes if it has a dot"),
        ("models = ['a']", "should be a table"),
        ("[models.a", "not valid TOML"),
        ('[models.a]\nsource = "C:\\Users\\me"', "'single quotes'"),
        (
            "[models.a]\nruntime = 'sglnag'",
            "models.a.runtime: unknown runtime; did you mean sglang?",
        ),
        ("[models.a]\nruntime = 'vllm'", "models.a.urls: this is required"),
        ("[models.a]\nruntime = 'vllm'\nurl = 'http://a'", "did you mean urls?"),
        ("[models.a]\nruntime = 'vllm'\nurls = ['gpu:80']", "models.a.urls[0]: it should be like"),
        ("[models.a]\nruntime = 'vllm'\nurls = ['http://a', 'http://a/v1/']", "listed twice"),
        ("[models.a]\nruntime = 'vllm'\nurls = ['http://u:p@a']", "no credentials"),
        (f"{ENGINE}prefill_urls = ['http://a/']", "http://a is in both urls and prefill_urls"),
        (f"{ENGINE}prefill_urls = 'http://b'", "models.a.prefill_urls: input should be a list"),
        (f"{ENGINE}draining = ['http://b']", "draining has http://b, which is not in urls"),
        (ENGINE.replace("vllm", "llamacpp") + "prefill_urls = ['http://b']", "cannot split"),
        (f"{ENGINE}task = 'embedding'", "a.task: input should be 'generate', 'embed' or 'rank'"),
        (f"{ENGINE}task = 'embed'\nprefill_urls = ['http://b']", "remove prefill_urls"),
        (f"{ENGINE}task = 'rank'\nrequire_guard = true", "remove require_guard"),
        (f"{ENGINE}context = 128", "context should be greater than or equal to 256"),
        ("[models.a]\nurls = ['http://a']", "models.a.urls: this is for an upstream engine"),
        ("[models.a]\nfallback = { runtime = 'vllm', ursl = [] }", "a.fallback.ursl: unknown key"),
        ("[models.a]\nfallback = { fallback = {} }", "cannot have a fallback"),
        ("[models.a]\ndatabase = 'postgresql://a'", "top of the file"),
        ("database = 'mysql://a'", "database: it should start with postgresql://"),
    ],
)
def test_a_mistake_gets_its_key_and_cause(read, text, words):
    with pytest.raises(SetupError) as error:
        read(text)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "value",
    ["~nobody-here/a", "a" * 5000, "http://[", "http://a:99999", "a\\u0000b", "\\n"],
    ids=range(6),
)
@pytest.mark.parametrize(
    "line",
    [
        'webhook = "{}"',
        'models.a.source = "{}"',
        'models.a.shared_prompts = ["{}"]',
        'models.a = {{ runtime = "vllm", urls = ["{}"] }}',
        'models.a."{}" = 1',
    ],
    ids=range(5),
)
def test_an_awkward_value_is_read_or_refused_in_one_line(read, line, value):
    refusal = ""
    try:
        read(line.format(value))
    except SetupError as error:
        refusal = str(error)
    assert "\n" not in refusal


def test_nesting_that_is_too_deep_is_refused(read):
    with pytest.raises(SetupError, match="not valid TOML"):
        read("a = " + "[" * 5000)


def test_origins_are_read_as_a_browser_writes_them(tmp_path):
    file = tmp_path / "partywall.toml"
    file.write_text('cors_origins = ["HTTPS://App.Example:443/", "tauri://localhost"]')
    assert read_config(file).cors_origins == ["https://app.example", "tauri://localhost"]
    for wrong in ("app.example", "https://*.example", "https://app.example/chat"):
        file.write_text(f'cors_origins = ["{wrong}"]')
        with pytest.raises(SetupError, match=r"cors_origins\[0\]: it should be like"):
            read_config(file)
