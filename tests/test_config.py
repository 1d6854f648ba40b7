import pytest

from partywall.config import read_config
from partywall.errors import SetupError

SAMPLE = '[models."@acme/é"]\nsource = "./weights"\nshared_prompts = ["prompts/a.txt"]\n'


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
        ("[models.a]\nshared_prompts = 'a.txt'", "models.a.shared_prompts: input should be a"),
        ("[models.llama-3.1]", "needs quotes if it has a dot"),
        ("models = ['a']", "should be a table"),
        ("[models.a", "not valid TOML"),
    ],
)
def test_a_mistake_gets_its_key_and_cause(read, text, words):
    with pytest.raises(SetupError) as error:
        read(text)
    assert words in str(error.value)
