"""`evaluate_models` and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from mlxq.evaluation.scoring import Model, Score, evaluate
from mlxq.quality.behaviour import ProbeResults, TaskResults
from mlxq.runtime import Progress
from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.runtime.long_work import long_work


@dataclass(frozen=True)
class Evaluation:
    """One checkpoint's scores. Those that do not apply to its kind of model are None.

    Attributes:
        checkpoint: The checkpoint's name, or its whole path or Hub id if another has the same name.
        bytes, bpw: The size of its weights, and that size in bits per parameter of the source.
        windows, length: The number of windows that were scored, and the tokens in each.
        kl: The mean KL(source ‖ checkpoint) in nats per token.
        kl_stderr: Its standard error over windows. None for a single window.
        kl_p99: Its 99th percentile over tokens.
        top1: The share of positions where both models rank the same token or passage first.
        ppl, source_ppl: The perplexities of the checkpoint and the source on the text.
        by_domain: The KL on each kind of built-in text. None for any other text.
        by_position: The KL in each quarter of the window, keyed by token range, such as `"1-128"`.
        by_reply: The KL on the replies of built-in `"chats"` and `"tool calls"`, rendered with the
            model's chat template. It has the kinds that the template supports, or is None.
        text_kl, image_kl: For a vision model, the two parts that `kl` is the mean of.
        cosine, cosine_stderr, cosine_min: For an embedding model, the cosine similarity with the
            source's vectors.
        tau, tau_stderr: For a reranker: Kendall's tau between its ranking and the source's.
        score_error, source_spread: For a reranker, its mean score error, and the spread of the
            source's scores.
        pictures, clips, queries: How many of each were scored.
        kv_bits: The bits of the KV cache that the checkpoint ran with.
        probes: For each probe: its `count` of items, the shares that the `source` and the
            `checkpoint` get right, the confidence `interval` of their difference, and whether that
            shows a `loss`. A probe that was skipped has only the reason why it is `not_applicable`.
        tasks: For each task and metric: `source`, `checkpoint`, `source_stderr` and
            `checkpoint_stderr`.
    """

    checkpoint: str
    bytes: int
    bpw: float
    windows: int
    length: int
    kl: float | None = None
    kl_stderr: float | None = None
    kl_p99: float | None = None
    top1: float | None = None
    ppl: float | None = None
    source_ppl: float | None = None
    cosine: float | None = None
    cosine_stderr: float | None = None
    cosine_min: float | None = None
    by_domain: dict[str, float] | None = field(default=None, hash=False)
    by_position: dict[str, float] | None = field(default=None, hash=False)
    text_kl: float | None = None
    image_kl: float | None = None
    tau: float | None = None
    tau_stderr: float | None = None
    score_error: float | None = None
    source_spread: float | None = None
    pictures: int | None = None
    clips: int | None = None
    queries: int | None = None
    kv_bits: int | None = None
    probes: ProbeResults | None = field(default=None, hash=False)
    tasks: TaskResults | None = field(default=None, hash=False)
    by_reply: dict[str, float] | None = field(default=None, hash=False)


def _evaluation(score: Score) -> Evaluation:
    names = [each.name for each in fields(Evaluation) if each.name in score.metrics]
    return Evaluation(score.name, score.bytes, score.bpw, **{x: score.metrics[x] for x in names})


@checked_arguments
@long_work()
def evaluate_models(
    source: Model,
    checkpoints: Model | Sequence[Model],
    *,
    text: PathLike | None = None,
    windows: int | None = None,
    length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    data: PathLike | None = None,
    probes: bool = False,
    kv_bits: int | None = None,
    tasks: str | Sequence[str] | None = None,
    task_limit: int | None = None,
) -> list[Evaluation]:
    """Compare quantized models with their source, in float32.

    A model in files is read one layer at a time. A model in memory is not modified.

    Args:
        source, checkpoints: Folders, Hub ids or modules. A family's folder stands for all its
            sizes. If all are modules and none came from `mlxq.load`, pass one of them as
            `(model, tokenizer)`.
        text: A UTF-8 file. By default, built-in text that calibration never sees.
        data: Other data to use instead of text: a folder of images or recordings, or a file of
            queries with passages.
        windows, length: The number of windows, spread evenly over the text, and the tokens in each.
            The defaults are 8 and 512, or 64 and 32 for embeddings.
        probes: Also test whether each model still stops, calls tools, reasons, copies and
            retrieves.
        kv_bits: Run the checkpoints, but not the source, with the stock quantized KV cache.
        tasks, task_limit: Also run these lm-evaluation-harness tasks, given by name or YAML file,
            on at most `task_limit` items each.
        revision: The source's branch, tag or commit.
        trust_remote_code: Let the repos' own Python files run.
        progress: Receives the stages, notes and warnings.

    Returns:
        The scores of each checkpoint.

    Raises:
        OptionError: A number is out of range, or the models do not support `kv_bits` or `tasks`.
        SourceError: A model or the data cannot be read, or the models are of different kinds.

    Example:
        >>> source, small = mlxq.load(SOURCE)[0], mlxq.load(SOURCE, bits=4)[0]  # doctest: +SKIP
        >>> evaluate_models(source, small)[0].kl  # doctest: +SKIP
    """
    scores = evaluate(
        source,
        checkpoints,
        text=text,
        data=data,
        windows=windows,
        length=length,
        probes=probes,
        kv_bits=kv_bits,
        tasks=tasks,
        task_limit=task_limit,
        revision=revision,
        trust_remote_code=trust_remote_code,
        progress=progress or Progress(),
    )
    return [_evaluation(score) for score in scores]
