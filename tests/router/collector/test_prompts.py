import itertools
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.client import Invalid
from router.collector import read_prompts
from router.collector.journal import Journal
from router.collector.prompts import in_epochs
from router.collector.source import Source

CLEAN = '{"id": 1, "text": "é\u2028\x85 two"}\n{"text": "b"}\n'


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "prompts.jsonl").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(tmp_path / "prompts.jsonl")

    return read


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", " \n\t\n"), CLEAN[:-1]]
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == [{"id": 1, "text": "é\u2028\x85 two"}, {"text": "b"}]


@pytest.mark.parametrize(
    "line", [b'{"text": ', b"[1]", b"{'a': 1}", b'{"text": "\xe9"}', b'{"id": ""}', b'{"id": 1}', b"{} {}"]
)
def test_a_bad_line_is_named_by_its_number(read, line):
    with pytest.raises(Invalid, match=r"prompts\.jsonl, line 4: "):
        read(CLEAN.encode() + b"\r\n" + line)


def test_an_empty_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(Invalid, match="no prompts"):
        read("\n")
    with pytest.raises(Invalid, match="No such file"):
        read_prompts(tmp_path / "other")


def test_each_epoch_is_shuffled_anew_and_alike_in_every_run():
    first, second = (list(in_epochs(range(9), 2, shuffle=5)) for _ in range(2))
    assert first == second
    assert first[0] != first[1]
    assert sorted(first[0]) == sorted(first[1]) == list(range(9))


@given(st.lists(st.sampled_from(["take", "take", "end oldest", "end newest", "crash"]), max_size=60), st.booleans())
def test_crashes_skip_no_prompt_and_repeat_none_that_ended(steps, endless):
    def start():
        source = Source(in_epochs(itertools.count() if endless else range(7), None, None), journal, None)
        for draw in source.unfinished():
            source.put_back(draw)
        return source

    with closing(Journal(None)) as journal:
        source, running, ended = start(), [], []
        for step in steps:
            if step == "take":
                running.append(source.take())
            elif step == "crash":
                source, running = start(), []
            elif running:
                ended.append(running.pop(0 if step == "end oldest" else -1))
                source.scored(ended[-1], solved=False)
        source = start()
        ended += [source.take() for _ in range(70 - len(ended))]
    assert sorted(draw.prompt for draw in ended) == sorted(n if endless else n % 7 for n in range(70))
