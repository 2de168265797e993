import re
import shutil
import struct
import subprocess

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.rope_utils import initialize_rope
from transformers import AutoTokenizer

from mlxq import OptionError, Progress, SourceError, convert_model
from mlxq.storage.formats.gguf.tokenizer import tokenizer_files
from tests.support.gguf_files import Type, write_gguf
from tests.support.models import config_of, stock_kl, stock_model, tensors_of, write_model
from tests.support.published import (
    GEMMA4,
    QWEN3_5,
    QWEN3_5_MOE,
    output_error,
    own_weights,
    whole_config,
    write,
)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_config_and_tokenizer_are_rebuilt(tiny, tmp_path, out, family):
    report = convert_model(write_gguf(tiny(family), tmp_path / "m.gguf", Type.Q8_0), out)
    assert report.dropped == [] and stock_kl(tiny(family), out) < 0.01
    ours, theirs = (mlx_lm.load(str(folder))[1] for folder in (out, tiny(family)))
    chat = [{"role": "user", "content": "In the  café, 12 things.\n"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert ours.eos_token_ids == theirs.eos_token_ids
    assert "license: mit" in (out / "README.md").read_text()


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_gemma_comes_out_in_bfloat16(tmp_path, out, family, kind):
    settings = {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}
    source = write_model(tmp_path / "source", family, query_pre_attn_scalar=32, **settings)
    report = convert_model(write_gguf(source, tmp_path / "m.gguf", Type[kind]), out, 8)
    assert report.dropped == [] and report.settings["dtype"] == "bfloat16"
    assert stock_kl(source, out) < 0.02


@pytest.mark.parametrize("text", [QWEN3_5, QWEN3_5_MOE], ids=["dense", "moe"])
def test_qwen3_5_keeps_its_codes_though_its_heads_are_reordered(tmp_path, out, text):
    source = write(tmp_path / "source", config := whole_config(text), own_weights(config))
    report = convert_model(write_gguf(source, tmp_path / "m.gguf", Type.Q8_0), out)
    direct = convert_model(source, tmp_path / "direct", 8, 32, method="rtn", dtype="float16").output
    assert report.dropped == [] and output_error(source, out) < 2 * output_error(source, direct)
    floats = write_gguf(source, tmp_path / "f32.gguf", Type.F32)
    found = tensors_of(convert_model(floats, tmp_path / "floats", 8, 32, method="rtn").output)
    assert all(mx.allclose(x, found[name], 1e-6, 1e-6) for name, x in tensors_of(direct).items())
    assert {x.reason for x in report.layers if "linear_attn" in x.path} == {
        "Q8_0 codes, repacked unchanged"
    }


def test_gemma4_has_two_sizes_of_head_and_norms_that_are_not_shifted(tmp_path, out):
    source = write(tmp_path / "source", GEMMA4, own_weights(GEMMA4))
    report = convert_model(write_gguf(source, tmp_path / "m.gguf", Type.F32), out, 16)
    assert report.dropped == [] and output_error(source, out) < 1e-4


def assert_repacked(file, out, tolerance):
    """Of a tensor whose rows GGUF does not permute."""
    [stored] = [t for t in gguf.GGUFReader(file).tensors if t.name == "blk.0.ffn_up.weight"]
    expected = gguf.dequantize(stored.data, stored.tensor_type)
    found = np.array(stock_model(out).layers[0].mlp.up_proj.weight.astype(mx.float32))
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_affine_types_keep_their_codes(tiny, tmp_path, out, kind):
    report = convert_model(file := write_gguf(tiny("llama"), tmp_path / "m.gguf", Type[kind]), out)
    assert {(x.scheme, x.reason) for x in report.layers} == {
        (f"{kind[1]}-bit/32", f"{kind} codes, repacked unchanged")
    }
    assert_repacked(file, out, 1e-7)


@pytest.mark.parametrize(("kind", "scheme"), [("MXFP4", "mxfp4"), ("TQ2_0", "2-bit/32")])
def test_fp4_and_ternary_types_keep_their_values(tmp_path, out, kind, scheme):
    source = write_model(tmp_path / "source", "mistral", hidden_size=256, head_dim=64)
    report = convert_model(file := write_gguf(source, tmp_path / "m.gguf", Type[kind]), out)
    assert {x.scheme for x in report.layers} == {scheme}
    assert_repacked(file, out, 1e-7)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q3_K_M", "IQ4_NL"])
def test_files_of_llama_quantize(tmp_path, out, kind):
    source = write_model(tmp_path / "source", "mistral", hidden_size=256, head_dim=64)
    floats, file = write_gguf(source, tmp_path / "f16.gguf"), tmp_path / "m.gguf"
    subprocess.run(["llama-quantize", floats, file, kind], check=True, capture_output=True)
    reasons = {x.path: (x.scheme, x.reason) for x in convert_model(file, out).layers}
    assert reasons["lm_head"] == ("6-bit/32", "Q6_K, dequantized and quantized again")
    assert_repacked(file, out, 1e-3 if kind in ("Q4_K_M", "Q5_K_M") else 0.17)


def test_another_width_needs_requantize_and_floats_do_not(tiny, tmp_path, out):
    with pytest.raises(OptionError, match="--requantize"):
        convert_model(write_gguf(tiny("qwen2"), tmp_path / "q8.gguf", Type.Q8_0), out, bits=4)
    report = convert_model(write_gguf(tiny("llama"), tmp_path / "f16.gguf"), out, bits=8)
    assert report.settings["method"] == "imatrix" and stock_kl(tiny("llama"), out) < 2e-3


def test_a_split_file_and_a_folder_of_several(tiny, tmp_path, out):
    (folder := tmp_path / "files").mkdir()
    write_gguf(tiny("llama"), folder / "m.gguf", Type.Q8_0, split_max_tensors=8)
    assert stock_kl(tiny("llama"), convert_model(folder, out).output) < 0.01
    write_gguf(tiny("llama"), folder / "other.gguf")
    with pytest.raises(SourceError, match=r"2 GGUF models.*other\.gguf"):
        convert_model(folder, out)
    (folder / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(SourceError, match="lacks m-00002-of-00003"):
        convert_model(folder / "m-00001-of-00003.gguf", out)


def test_llama_3_rope_is_recovered_from_its_frequencies(tiny, tmp_path, out):
    scaling = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    factors = initialize_rope(32, 50_000.0, False, scaling, 512)._freqs / 50_000.0 ** (
        mx.arange(16) / 16
    )
    extra = {"rope_freqs.weight": np.array(factors)}
    convert_model(
        write_gguf(tiny("llama"), tmp_path / "m.gguf", Type.Q8_0, extra_tensors=extra), out
    )
    assert config_of(out)["rope_scaling"] == scaling


ENDLESS_ARRAY = (
    b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + struct.pack("<IIQ", 9, 0, 1 << 60)
)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: content[:300], "truncated"),
        (lambda _: b"", "cannot read"),
        (lambda _: ENDLESS_ARRAY, "limit of"),
        (lambda content: content.replace(b"llama", b"bloom"), "architecture bloom"),
    ],
)
def test_bad_files(tiny, tmp_path, out, spoil, message):
    file = write_gguf(tiny("llama"), tmp_path / "m.gguf")
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(SourceError, match=message):
        convert_model(file, out)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["▁", "h", "i", "t", "e", "▁h", "▁hi", "he", "▁t", "▁the"]
    metadata = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces],
        "scores": [0.0] * 259 + [-float(i) for i in range(len(pieces))],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "unknown_token_id": 0,
    }
    metadata = {f"tokenizer.ggml.{k}": v for k, v in metadata.items()} | {
        "general.architecture": "llama"
    }
    for name, content in tokenizer_files(metadata, Progress()).items():
        (tmp_path / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode("hi theé</s>")
    assert tokenizer.convert_ids_to_tokens(ids) == [
        "<s>",
        "▁hi",
        "▁the",
        "<0xC3>",
        "<0xA9>",
        "</s>",
    ]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "hi theé"


def test_control_tokens_outside_the_byte_alphabet_stay_whole(llama, tmp_path, out):
    marks = {"<|im_start|>": "<\uff5cbegin\u2581of turn\uff5c>", "<|im_end|>": "<\uff5cend\uff5c>"}
    for file in (llama / "tokenizer.json", llama / "tokenizer_config.json"):
        file.write_text(re.sub(r"<\|im_\w+\|>", lambda mark: marks[mark[0]], file.read_text()))
    convert_model(write_gguf(llama, tmp_path / "m.gguf"), out, method="rtn")
    ours, theirs = (mlx_lm.load(str(folder))[1] for folder in (out, llama))
    text = "the".join(marks.values())
    assert ours.encode(text) == theirs.encode(text) and len(ours.encode(text)) == 3
    assert ours.decode(ours.encode(text)) == text and len(ours.get_vocab()) == 320
