"""The default's error feedback in the output head, and what the check says of the head."""

import shlex

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlxq
from mlxq.calibration.conversations import built_in_conversations
from mlxq.calibration.head import Head, HeadInputs
from mlxq.methods.gptq import error_feedback, scale_search
from tests.support.models import (
    assert_same_tensors,
    change_tensors,
    kl,
    stock_model,
    tensors_of,
    with_own_code,
    write_model,
)
from tests.support.opening import bound

BUILT_IN = "The keeper lit the lamp at dusk, and wrote the hour in his book."


def with_correlated_states(folder):
    """A trained model's final states lie near a few directions. A random one's do not."""
    basis = mx.random.normal((128, 8), key=mx.random.key(3))
    name = "model.layers.1.mlp.down_proj.weight"
    weight = tensors_of(folder)[name]
    change_tensors(folder, {name: (basis @ weight[:8]).astype(weight.dtype)})
    return folder


@pytest.mark.parametrize(("family", "head"), [("llama", "embed_tokens"), ("qwen3", "lm_head")])
def test_error_feedback_takes_much_of_the_heads_loss(tmp_path, monkeypatch, family, head):
    source = with_correlated_states(write_model(tmp_path / "source", family))
    only_the_head = {"bits": 3, "layers": ["*=none", f"{head}=3"]}
    with_feedback = mlxq.convert_model(source, tmp_path / "with", **only_the_head)
    monkeypatch.setattr(Head, "of", lambda *_: None)
    without = mlxq.convert_model(source, tmp_path / "without", **only_the_head)
    tokens = mx.random.randint(0, 256, (8, 48), key=mx.random.key(1))
    states = stock_model(source).model(tokens)

    def logits(folder):
        [table] = [x for k, x in tree_flatten(stock_model(folder)) if k.endswith(f"{head}.weight")]
        return states @ table.T

    losses = [kl(logits(source), logits(x.output)) for x in (with_feedback, without)]
    assert losses[0] < 0.6 * losses[1] and with_feedback.output_bytes == without.output_bytes


def test_the_head_is_most_exact_where_it_predicts_a_special_token(tiny, tmp_path, monkeypatch):
    source = tiny("qwen3")
    conversations = built_in_conversations(bound(source, mlxq.Progress()).task.tokenizer)
    [tokens] = conversations.by_kind.values()
    before = [number for number, token in enumerate(tokens[1:]) if token in conversations.special]
    states = stock_model(source).model(mx.array([tokens]))[0, mx.array(before)]

    def error(name):
        output = mlxq.convert_model(source, tmp_path / name, layers=["*=none", "lm_head=3"]).output
        difference = stock_model(output).lm_head(states) - stock_model(source).lm_head(states)
        return mx.square(difference).mean().item()

    monkeypatch.setattr("mlxq.calibration.head._CONVERSATION_SCALE", 1.0)
    emphasised = error("emphasised")
    monkeypatch.setattr("mlxq.tensor.observers.hessian.EMPHASIS", 1.0)
    assert emphasised < 0.8 * error("plain")


def test_a_conversation_counts_a_quarter_in_the_heads_hessian(tiny, tmp_path, monkeypatch):
    source = tiny("qwen3")
    [tokens] = built_in_conversations(
        bound(source, mlxq.Progress()).task.tokenizer
    ).by_kind.values()
    states = stock_model(source).model(mx.array([tokens])).astype(mx.float32)
    traces, hessian = [], HeadInputs.hessian
    monkeypatch.setattr("mlxq.tensor.observers.hessian.EMPHASIS", 1.0)
    monkeypatch.setattr(
        HeadInputs, "hessian", lambda x: traces.append(mx.trace(*hessian(x).strips)) or hessian(x)
    )
    mlxq.convert_model(source, tmp_path / "with")
    monkeypatch.setattr("mlxq.calibration.head._CONVERSATION_SCALE", 0.0)
    mlxq.convert_model(source, tmp_path / "without")
    share = (traces[0] - traces[-1]) / mx.square(states).sum()
    assert share.item() == pytest.approx(0.25, rel=0.02)


def test_further_text_reaches_the_head_alone_in_every_way_of_running(tiny, tmp_path, monkeypatch):
    source = tiny("qwen3")
    monkeypatch.setattr("mlxq.calibration.windows.built_in_texts", lambda: [BUILT_IN])
    counts, hessian = [], HeadInputs.hessian
    monkeypatch.setattr(
        HeadInputs, "hessian", lambda x: counts.append(hessian(x).count) or hessian(x)
    )
    one_pass = mlxq.convert_model(source, tmp_path / "one-pass").output
    [chats] = built_in_conversations(bound(source, mlxq.Progress()).task.tokenizer).by_kind.values()
    assert 3 * 128 <= counts[0] - len(chats) / 2 <= 4 * 128

    stored = mlxq.convert_model(source, tmp_path / "stored", statistics=tmp_path / "statistics")
    counts.clear()
    reused = mlxq.convert_model(source, tmp_path / "reused", statistics=tmp_path / "statistics")
    assert not counts
    in_memory = mlxq.quantize_model(mlxq.load(source)[0], bits=4, method="imatrix")
    for other in (stored.output, reused.output, dict(tree_flatten(in_memory.parameters()))):
        assert_same_tensors(one_pass, other)

    monkeypatch.setattr("mlxq.tasks.text.head_windows", lambda *_: [])
    short = tensors_of(mlxq.convert_model(source, tmp_path / "short").output)
    changed = {k for k, x in tensors_of(one_pass).items() if not mx.array_equal(x, short[k])}
    assert changed == {"lm_head.weight", "lm_head.scales", "lm_head.biases"}


@pytest.mark.parametrize("method", ["imatrix", "rtn"])
def test_the_checks_loss_of_the_head_is_what_stock_mlx_lm_finds(tmp_path, out, method):
    """With logits that the model scales after its head."""
    body = "def __call__(self, *a, **k):\n    return 3 * super().__call__(*a, **k)"
    source = with_own_code(write_model(tmp_path / "source", tie_word_embeddings=False), body)
    report = mlxq.convert_model(source, out, 3, method=method, check=True, trust_remote_code=True)
    tokens = mx.concatenate(bound(source, mlxq.Progress(), True).task.smoke_batches())
    model = stock_model(source)
    expected = model(tokens)
    mx.eval(expected)
    model.lm_head = stock_model(out).lm_head
    assert report.check["head_kl"] == pytest.approx(kl(expected, model(tokens)), rel=1e-3)
    assert 0 < report.head_share < 1


def test_a_float_head_has_no_share(tiny, out):
    report = mlxq.convert_model(tiny("qwen3"), out, layers=["lm_head=none"])
    assert report.head_share is None and "head_kl" not in report.check


def test_the_summary_names_a_command_that_loses_less_at_the_same_size(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_model(tmp_path / "my model", "qwen3")
    assert "Instead:" not in run("convert", source, "-o", "even")
    # Blocks that add little to the stream lose little, and an embedding on a grid loses nothing.
    tensors = tensors_of(source)
    quiet = {k: x / 8 for k, x in tensors.items() if "o_proj" in k or "down_proj" in k}
    table = "model.embed_tokens.weight"
    change_tensors(source, quiet | {table: mx.sign(tensors[table])})

    printed = run("convert", source, "-o", "uniform", "--dtype", "bfloat16")
    [line] = [line for line in printed.splitlines() if line.startswith("Instead:")]
    report = mlxq.convert_model(source, "from Python", dtype="bfloat16")
    assert line.endswith(f" {report.budget_command}")
    command = shlex.split(line)
    arguments = command[command.index("convert") :]
    assert "bfloat16" in arguments and "Instead:" not in run(*arguments, "-o", "budget")
    uniform, budget = (mlxq.Report.load(name) for name in ("uniform", "budget"))
    assert 0.98 * uniform.output_bytes < budget.output_bytes <= uniform.output_bytes
    assert budget.check["kl"] < 0.8 * uniform.check["kl"]


@pytest.mark.parametrize("options", [{}, {"method": "gptq", "calibration_tokens": 256}], ids=str)
def test_a_gpu_searches_a_tall_head_in_runs_of_bounded_size(tmp_path, out, monkeypatch, options):
    source = write_model(tmp_path / "source", "qwen3", vocab_size=2048)
    sizes, round_in_turn = [], scale_search._round_in_turn

    def spy(targets, *rest):
        sizes.append(targets.size)
        return round_in_turn(targets, *rest)

    monkeypatch.setenv("MLXQ_WORK_AS", "gpu")
    monkeypatch.setattr(scale_search, "_round_in_turn", spy)
    monkeypatch.setattr(error_feedback, "_MOST_SEARCH_VALUES", 1 << 19)
    mlxq.convert_model(source, out, layers=["*=none", "lm_head=4"], check=False, **options)
    assert 1 << 17 < max(sizes) <= 1 << 19
