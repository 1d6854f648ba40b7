from hypothesis import given
from hypothesis import strategies as st

from partywall.engine.detokenizer import Detokenizer

FEW_CHARACTERS = st.text("abé🌍", min_size=1, max_size=4)


def streamed(pieces, stops):
    stream = Detokenizer(stops)
    sent = []
    for index, piece in enumerate(pieces):
        if not stream.stopped:
            sent.append(stream.push(piece, last=index == len(pieces) - 1))
    return sent


@given(st.lists(FEW_CHARACTERS | st.text()), st.lists(FEW_CHARACTERS, max_size=3), st.data())
def test_any_cutting_gives_the_text_before_the_first_stop(parts, stops, data):
    text = "".join(parts)
    encoded = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(encoded)))))
    pieces = [encoded[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    endings = (
        text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
        for end in range(len(text) + 1)
        if text[:end].endswith(tuple(stops))
    )
    assert "".join(streamed(pieces, stops)) == next(endings, text)


def test_only_a_possible_stop_is_held_back():
    assert streamed([b"red gre", b"en", b" grass", b" g"], ["green bl"]) == [
        "red ",
        "",
        "green grass",
        " g",
    ]


def test_a_broken_character_becomes_a_replacement():
    assert "".join(streamed([b"a\xff", b"\xf0\x9f"], [])) == "a\ufffd\ufffd"
