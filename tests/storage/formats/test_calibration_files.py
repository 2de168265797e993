"""Every usual form of a calibration file gives what clean JSON Lines give."""

import csv
import gzip
import io
import json
import os
import sys
import threading

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import MlxqWarning, Progress, SourceError, convert_model
from mlxq.storage.formats.calibration import read_calibration
from mlxq.storage.formats.text import MAX_TEXT_BYTES
from tests.support.models import assert_same_tensors
from tests.support.records import CHATS, PAIRS, jsonl


def table(records, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=separator)
    writer.writeheader()
    cells = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records]
    writer.writerows(cells)
    return text.getvalue().encode("utf-8-sig")


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "a.jsonl": jsonl,
    "array.jsonl": lambda records: json.dumps(records).encode(),
    "indented.JSON": lambda records: json.dumps(records, indent=1).encode(),
    "lines.json.gz": lambda records: gzip.compress(jsonl(records)),
    "a.csv": table,
    "semicolons.csv.gz": lambda records: gzip.compress(b"My data\n\n" + table(records, ";")[3:]),
    "a.tsv": lambda records: table(records, "\t"),
    "a.parquet": parquet,
}
LAYOUTS = {
    "messages": lambda q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
    },
    "sharegpt": lambda q, a: {
        "id": "7",
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}],
    },
    "typed": lambda q, a: {
        "messages": [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]},
            {"role": "assistant", "content": [{"type": "text", "text": a}]},
        ]
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completions": lambda q, a: {"Prompt": q, "Completion": a},
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_calibration(folder / name, Progress())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chats(tmp_path, form, layout):
    records = [LAYOUTS[layout](*pair) for pair in PAIRS]
    assert read(tmp_path, form, FORMS[form](records)) == CHATS


@given(
    st.sampled_from(list(FORMS)),
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).filter(str.strip),
        min_size=1,
    ),
)
def test_any_texts_in_any_form(tmp_path, form, texts):
    assert read(tmp_path, form, FORMS[form]([{"id": "1", "text": text} for text in texts])) == texts


def test_alpacas_input_and_a_system_prompt(tmp_path):
    record = {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3"}
    [chat] = read(tmp_path, "a.jsonl", jsonl([record]))
    assert [message["content"] for message in chat] == ["Be brief.", "Add.\n\n1 2", "3"]


def test_half_an_emoji_is_replaced(tmp_path):
    assert read(tmp_path, "a.jsonl", jsonl([{"text": "Hi \ud83d"}])) == ["Hi \ufffd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl([{"text": "a"}, {"title": "b"}]), 'line 2 needs "text"'),
        ("a.jsonl", jsonl([{"messages": [{"role": "user", "words": "a"}]}]), "line 1 needs"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
        ("a.csv", b"id,title\n1,a\n", "needs a header row"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has more cells"),
        ("a.csv", b'text\n"open\n', "is not CSV"),
        ("a.jsonl.gz", gzip.compress(jsonl([{"text": "a"}] * 99))[:-9], "cannot read"),
        ("a.parquet", b"PAR1", "as Parquet"),
    ],
    ids=range(8),
)
def test_bad_files_are_refused_with_the_place(tmp_path, name, content, message):
    with pytest.raises(SourceError, match=message):
        read(tmp_path, name, content)


def test_what_unpacks_or_flows_past_the_limit_is_refused(tmp_path):
    with pytest.raises(SourceError, match="over the limit"):
        read(tmp_path, "a.txt.gz", gzip.compress(b"a" * (MAX_TEXT_BYTES + 1), 1))
    with pytest.raises(SourceError, match="over the limit"):
        read(tmp_path, "a.parquet", parquet([{"text": "a" * 100_000}] * 700))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[b"a" * (MAX_TEXT_BYTES + 1)]).start()
    with pytest.raises(SourceError, match="over the limit"):
        read_calibration(pipe, Progress())


def test_without_pyarrow_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SourceError, match=r"mlxq\[parquet\]"):
        read(tmp_path, "a.parquet", b"")


def test_chats_that_the_template_rejects_are_left_out_and_counted(llama, tmp_path, out):
    strict = (
        "{% for m in messages %}{{ m.content }}"
        "{{ raise_exception('no tools') if m.role == 'tool' }}{% endfor %}"
    )
    (llama / "chat_template.jinja").write_text(strict)
    odd = [{"role": "tool", "content": "42"}]
    for name, chats in {"clean": CHATS, "mixed": [odd, *CHATS, odd], "odd": [odd]}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl({"messages": chat} for chat in chats))
    with pytest.warns(MlxqWarning, match="Left out 2 of 4 .*no tools"):
        convert_model(llama, out, calibration=tmp_path / "mixed.jsonl", check=False)
    clean = convert_model(llama, tmp_path / "q", calibration=tmp_path / "clean.jsonl", check=False)
    assert_same_tensors(out, clean.output)
    with pytest.raises(SourceError, match="no tools"):
        convert_model(llama, tmp_path / "none", calibration=tmp_path / "odd.jsonl")


def test_spaces_after_commas_are_text_unless_the_header_has_them_too(tmp_path):
    assert read(tmp_path, "typed.csv", b'id, text\n1, "one, two"\n2, three\n') == [
        "one, two",
        "three",
    ]
    assert read(tmp_path, "saved.csv", b"id,text\n1,    indented\n") == ["    indented"]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("b.csv", ";")])
@given(st.lists(st.text('ab ,;|\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_a_table_of_one_column_keeps_every_separator_as_text(tmp_path, name, separator, texts):
    assert read(tmp_path, name, table([{"text": text} for text in texts], separator)) == texts


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_empty_column_does_not_hide_another(tmp_path, form):
    records = [{"text": " ", "messages": CHATS[0]}, {"text": "A text.", "messages": []}]
    assert read(tmp_path, form, FORMS[form](records)) == [CHATS[0], "A text."]


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.tsv"])
def test_a_nan_is_an_empty_cell(tmp_path, form):
    nan = float("nan")
    records = [{"system": nan, "instruction": q, "input": nan, "output": a} for q, a in PAIRS]
    assert read(tmp_path, form, FORMS[form](records)) == CHATS


def test_parquet_bytes_are_read_as_utf_8(tmp_path):
    assert read(tmp_path, "a.parquet", parquet([{"text": "Größe".encode()}])) == ["Größe"]
    with pytest.raises(SourceError, match=r"row 1 has bytes that are not UTF-8"):
        read(tmp_path, "a.parquet", parquet([{"text": "Größe".encode("latin-1")}]))
