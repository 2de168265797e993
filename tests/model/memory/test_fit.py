"""`--fit`, judged by the memory that stock mlx-lm takes."""

import gc
import re
import shlex

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlxq import MlxqWarning, OptionError, Report, SourceError, convert_model
from mlxq.model.memory.macs import GIB, parse_memory, smallest_mac
from mlxq.runtime import size_text
from tests.support.models import (
    FAMILIES,
    change_config,
    config_of,
    tensors_of,
    with_own_code,
    write_model,
)

LONG = {"max_position_embeddings": 1 << 17}
GATED_DELTA = FAMILIES["qwen3_moe"] | {
    **{"model_type": "qwen3_next", "num_hidden_layers": 4, "full_attention_interval": 2},
    **{"linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "partial_rotary_factor": 0.5},
    "shared_expert_intermediate_size": 64,
}
KINDS = {
    "dense": ("llama", {"head_dim": 64, "num_hidden_layers": 3}),
    "experts": ("qwen3_moe", {"num_hidden_layers": 3}),
    "sliding": ("gemma3_text", {"num_hidden_layers": 3, "sliding_window": 128}),
    "latent": ("deepseek_v3", {}),
    "convolution": ("lfm2", {"num_hidden_layers": 3}),
    "gated delta": ("qwen3", GATED_DELTA),
}


def source_of(kind, folder):
    family, settings = KINDS[kind]
    return write_model(folder / "source", family, **settings | LONG)


def generate(folder, context, **settings):
    """The peak of memory, and the size of the cache at the end."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    before, (model, _) = mx.get_active_memory(), load_model(folder)
    mx.reset_peak_memory()
    cache, prompt = make_prompt_cache(model), mx.arange(context - 3) % 256
    list(generate_step(prompt, model, max_tokens=2, prompt_cache=cache, **settings))
    return mx.get_peak_memory() - before, sum(part.nbytes for part in cache)


def planned(source, **options):
    return convert_model(source, dry_run=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_peak_of_stock_generation_is_a_little_under_the_prediction(kind, tmp_path, out):
    source = source_of(kind, tmp_path)
    fit = convert_model(source, out, fit="8GB", context=1024, method="rtn").fit
    peak, cache = generate(out, 1024)
    if mx.default_device() == mx.cpu:
        assert 0.8 <= peak / (fit.peak_bytes + fit.cpu_extra_bytes) <= 1
    else:  # The model must fit. How much room is left has been measured on the CPU alone.
        assert peak <= fit.peak_bytes
    assert cache <= fit.cache_bytes and (kind == "sliding" or fit.cache_bytes < 1.02 * cache)
    assert fit == Report.load(out).fit == planned(source, fit="8GB", context=1024).fit


@pytest.mark.parametrize(("kind", "bits", "context"), [("dense", 4, 1024), ("convolution", 8, 768)])
def test_so_it_is_with_the_quantized_cache_of_the_cards_snippet(kind, bits, context, tmp_path, out):
    family, settings = KINDS[kind]
    wide_heads = {"num_attention_heads": 2, "head_dim": 64}
    source = write_model(tmp_path / "source", family, **settings | LONG | wide_heads)
    options = {"fit": "8GB", "context": context, "prefill_step_size": 256, "method": "rtn"}
    fit = convert_model(source, out, kv_bits=bits, **options).fit
    [snippet] = re.findall(r"max_tokens=32, (.*)\)\)", (out / "README.md").read_text())
    generating = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", snippet)}
    assert generating == {"kv_bits": bits, "quantized_kv_start": 0, "prefill_step_size": 256}
    peak, cache = generate(out, context, **generating)
    if mx.default_device() == mx.cpu:
        assert 0.8 <= peak / (fit.peak_bytes + fit.cpu_extra_bytes) <= 1
    assert cache <= fit.cache_bytes < 1.02 * cache
    unquantized = planned(source, **options).fit
    assert fit.cache_bytes < 0.6 * unquantized.cache_bytes
    assert fit.scratch_bytes > unquantized.scratch_bytes, "its attention is not fused"


@pytest.mark.parametrize("kind", ["sliding", "experts"])
def test_a_cache_that_stock_cannot_quantize_is_refused(kind, tmp_path):
    """One rotates, and the other's heads are narrower than a group."""
    with pytest.raises(OptionError, match="cannot run with a quantized KV cache"):
        planned(source_of(kind, tmp_path), fit="8GB", kv_bits=4)


def test_the_cache_of_a_sliding_window_stops_growing(tmp_path):
    source = source_of("sliding", tmp_path)
    short, long = (planned(source, fit="64GB", context=n).fit.cache_bytes for n in (8192, 16_384))
    assert long - short == 8192 * 2 * 2 * 32 * 2  # The keys and values of the one full layer.


def test_only_a_cpu_holds_the_scores_of_heads_that_metal_fuses(tmp_path):
    scores = 4 * 2048 * 32_768 * 2
    fused, odd = (
        planned(source_of(kind, tmp_path / kind), fit="8GB", context=32_768).fit
        for kind in ("dense", "experts")
    )
    assert fused.scratch_bytes < 0.2 * scores and scores < fused.cpu_extra_bytes < 1.5 * scores
    assert scores < odd.scratch_bytes and odd.cpu_extra_bytes == 0


def memory_for(source, bits_per_weight, context):
    report = planned(source, fit="8GB", context=context)
    others = report.fit.cache_bytes + report.fit.scratch_bytes
    return round(1.5 / 0.95 * (others + bits_per_weight * report.parameters / 8))


def test_what_remains_of_the_memory_is_the_size_budget(llama, out):
    report = convert_model(llama, out, fit=memory_for(llama, 5.2, 256), context=256)
    fit = report.fit
    assert report.bits_per_weight == pytest.approx(5.2, rel=0.01) and report.check["kl"] < 0.05
    assert fit.weights_bytes == sum(file.stat().st_size for file in out.glob("*.safetensors"))
    assert fit.weights_bytes + fit.cache_bytes + fit.scratch_bytes == fit.peak_bytes
    assert 0.05 <= fit.free_bytes / fit.limit_bytes < 0.06
    assert f"leaves {size_text(fit.free_bytes)} free" in str(fit)


def test_it_stops_at_six_bits_and_says_how_to_get_more(llama):
    report = planned(llama, fit="8GB")
    assert {layer.scheme for layer in report.layers} == {"6-bit/64"}
    assert "add --bits 16" in str(report.notes)
    roomy = planned(llama, fit=(memory := memory_for(llama, 7.55, 256)), context=256)
    [more] = re.findall(r"add --target-bpw ([\d.]+\d)", str(roomy.notes))
    assert planned(llama, fit=memory, context=256, target_bpw=float(more)).bits_per_weight > 7.3


def test_next_to_a_size_it_answers_whether_that_size_fits(llama):
    memory = {"fit": memory_for(llama, 5, 256), "context": 256}
    report = planned(llama, bits=4, **memory)
    assert report.output.name == "llama-4bit" and report.fit.free_bytes > 0
    assert report.layers == planned(llama, bits=4).layers
    assert planned(llama, mode="mxfp4", **memory).fit
    with pytest.raises(OptionError, match=r"do not fit.*--fit makes a model of 5\.0"):
        planned(llama, bits=16, **memory)


@pytest.mark.parametrize("options", [{"context": 5000}, {"fit": "8GB"}], ids=str)
def test_the_mac_is_given_for_the_context_that_was_asked_for(tmp_path, options):
    source = source_of("dense", tmp_path)
    change_config(source, max_position_embeddings=40_960)
    assert f"{options.get('context', 8192):,} tokens" in planned(source, **options).macs_text


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_a_token_reads_the_head_its_experts_and_one_row_of_the_embedding(tiny, out, family):
    report = convert_model(tiny(family), out, method="rtn")
    config, tensors, expected = config_of(out), tensors_of(out), 0
    for name, array in tensors.items():
        if "switch_mlp" in name:
            expected += array.nbytes * config["num_experts_per_tok"] / config["num_experts"]
        elif "embed_tokens" in name:
            expected += array.nbytes * (1 / len(array) + ("lm_head.weight" not in tensors))
        elif "norm" not in name:
            expected += array.nbytes
    assert report.read_bytes == round(expected)
    assert f"reads {size_text(report.read_bytes)}" in (out / "README.md").read_text()


def test_a_poor_result_is_announced_with_what_would_do_better(llama):
    with pytest.warns(MlxqWarning, match="quality will be poor") as caught:
        planned(llama, fit=(memory := memory_for(llama, 3.2, 512)), context=512)
    shorter = re.search(r"a shorter context .*?--context (\d+)", str(caught[0].message))[1]
    assert planned(llama, fit=memory, context=int(shorter)).bits_per_weight > 4.5


def test_where_nothing_fits_the_remedies_do(tmp_path, out):
    source = source_of("dense", tmp_path)
    with pytest.raises(OptionError, match=r"nothing fits.*quantized KV cache") as caught:
        convert_model(source, out, fit="128MB", context=65_536)
    good, poor = re.findall(r"a shorter context .*?--context (\d+)", str(caught.value))
    assert str(caught.value).index("A poor model") > str(caught.value).index(good)
    assert planned(source, fit="128MB", context=int(good)).bits_per_weight >= 4.5
    assert planned(source, fit="128MB", context=int(poor)).fit and not out.exists()
    with pytest.raises(OptionError, match="nothing fits"):
        planned(source, fit="128MB", context=int(poor) + 256)


def test_each_remedy_is_a_command_that_works(tmp_path, run, refused):
    source = source_of("dense", tmp_path / "my models")
    flags = ["--method", "rtn", "--fit", "128MB", "--context", "64k"]
    commands = list(map(shlex.split, re.findall("`(.*?)`", refused("convert", source, *flags))))
    assert len(commands) == 6 and "--kv-bits" in commands[1]
    for command in commands:
        printed = run(*command[command.index("convert") :], "--dry-run", "--verbose")
        assert "method rtn" in printed and "Memory:" in printed


def test_a_dry_run_of_several_sizes_is_one_table(tmp_path, run):
    source = source_of("dense", tmp_path)
    lines = run("convert", source, "--dry-run", "--bits", "3,4,8").splitlines()
    assert all(word in lines[0] for word in ("8,192", "32,768", "131,072", "read/token", "Mac"))
    for report in convert_model(source, bits=[3, 4, 8], dry_run=True):
        [line] = [line for line in lines if line.strip().startswith(report.output.name[-4:])]
        sizes = [report.output_bytes, report.read_bytes, *(need["bytes"] for need in report.memory)]
        assert all(size_text(size) in line for size in sizes) and "8 GB" in line
    assert len(lines) < 12 and max(map(len, lines)) <= 80


def test_a_sliding_cache_is_not_advised_to_be_quantized(tmp_path):
    with pytest.raises(OptionError, match="nothing fits") as caught:
        planned(source_of("sliding", tmp_path), fit="30MB", context=65_536)
    assert "--kv-bits" not in str(caught.value)


@pytest.mark.parametrize("text", ["16GB", " 16 gb ", "16G", "16GiB", "16384MB", 16 * GIB])
def test_memory_counts_as_apple_does(text):
    assert parse_memory(text) == (16 * GIB, 32 * GIB // 3)
    assert parse_memory("64GB")[1] == 48 * GIB and parse_memory("auto")[1] > 0


def test_the_gpu_gets_three_quarters_from_36_gb_on():
    assert parse_memory("32GB")[1] == 64 * GIB // 3
    assert parse_memory("36GB")[1] == 27 * GIB
    assert smallest_mac(26 * GIB) == 36 * GIB


@pytest.mark.parametrize(
    "options",
    [{"fit": "16"}, {"fit": "big"}, {"fit": ""}],
    ids=str,
)
def test_unclear_requests_are_refused(llama, options):
    with pytest.raises(OptionError, match="--fit"):
        planned(llama, **options)


def test_every_card_gives_the_memory_by_context(tmp_path, out):
    report = convert_model(source := source_of("dense", tmp_path), out, method="rtn")
    assert [need["context"] for need in report.memory] == [8192, 32_768, 131_072]
    fit = planned(source, fit="8GB", context=32_768).fit
    assert report.memory[1]["bytes"] == report.output_bytes + fit.cache_bytes + fit.scratch_bytes
    assert re.search(r"\| 32,768 \| [\d.]+ MB \| any Apple", (out / "README.md").read_text())


def test_code_that_cannot_run_on_shapes_alone_converts_but_cannot_be_fitted(llama, out):
    body = """
    def __call__(self, tokens, cache=None):
        return super().__call__(mx.array(tokens.tolist()), cache)
    """
    options = {"trust_remote_code": True, "method": "rtn"}
    assert convert_model(with_own_code(llama, body), out, **options).memory is None
    with pytest.raises(SourceError, match="cannot work out the memory"):
        planned(llama, fit="8GB", **options)
