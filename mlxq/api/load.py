"""`load`."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

import mlx.nn as nn

from mlxq.api.keywords import LoadKeywords
from mlxq.nn.module_tree import Model
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.runtime.long_work import long_work
from mlxq.toolkit.loading import config_of, load_model


@overload
def load(
    path_or_repo: PathLike,
    model: Model,
    model_config: Mapping[str, Any] | None = None,
    adapter_path: PathLike | None = None,
    lazy: bool = False,
    return_config: Literal[False] = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    tokenizer_config: Mapping[str, Any] | None = None,
    path_or_hf_repo: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[LoadKeywords],
) -> tuple[Model, Any]: ...


@overload
def load(
    path_or_repo: PathLike | None = None,
    model: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    adapter_path: PathLike | None = None,
    lazy: bool = False,
    return_config: Literal[False] = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    tokenizer_config: Mapping[str, Any] | None = None,
    path_or_hf_repo: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[LoadKeywords],
) -> tuple[nn.Module, Any]: ...


@overload
def load(
    path_or_repo: PathLike | None = None,
    model: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    adapter_path: PathLike | None = None,
    lazy: bool = False,
    *,
    return_config: Literal[True],
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer_config: Mapping[str, Any] | None = None,
    path_or_hf_repo: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[LoadKeywords],
) -> tuple[nn.Module, Any, dict[str, Any]]: ...


@checked_arguments
@long_work()
def load(
    path_or_repo: PathLike | None = None,
    model: nn.Module | Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    adapter_path: PathLike | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    tokenizer_config: Mapping[str, Any] | None = None,
    path_or_hf_repo: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[LoadKeywords],
) -> tuple[Any, ...]:
    """Load a float or quantized checkpoint as `mlx_lm.load` does, or quantize it while loading.

    Args:
        path_or_repo: A folder, a weights file, a Hub id or a Hub URL. mlx-lm's name for it,
            `path_or_hf_repo`, works too.
        model: A newly built model to load into, if the architecture is your own. A plain dict
            here is the `tokenizer_config`, as in mlx-lm.
        model_config: Entries that replace those of config.json, such as `{"rope_theta": 1e6}`.
        return_config: Also return the model's config.
        tokenizer_config: Settings for transformers' tokenizer, such as `{"eos_token": "<|end|>"}`.
        adapter_path: A LoRA or DoRA adapter. An mlx-lm adapter is attached as separate layers, as
            in mlx-lm. Any other adapter, such as one from PEFT, is merged into the weights.
        lazy: Read each weight only when it is first used. Weights that mlxq has to decode, cast,
            merge or quantize are still read immediately.
        revision: The Hub branch, tag or commit.
        trust_remote_code: Let the repo's own Python files run.
        progress: Receives the stages, notes and warnings.
        options: The options of `convert_model` that choose the schemes, the method and the
            calibration. With a size, such as `bits=4`, the source is quantized as it is read, and
            is never held in memory as floats. Without a size, only `dtype`, `text_only` and `drop`
            are accepted.

    Returns:
        The model, in evaluation mode, and its tokenizer, which is None if the checkpoint has none.
        With `return_config`, the config follows.

    Raises:
        OptionError: An option is invalid, or needs a size.
        SourceError: The checkpoint or the adapter is missing, damaged or unsupported.
        HubError: A download failed.

    Example:
        >>> model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", bits=4)  # doctest: +SKIP
    """
    where = path_or_hf_repo if path_or_repo is None else path_or_repo
    if where is None or None not in (path_or_repo, path_or_hf_repo):
        raise OptionError("give load one model: a folder or a Hub id")
    if model is not None and not isinstance(model, nn.Module):
        if tokenizer_config is not None or not isinstance(model, Mapping):
            raise OptionError(
                "load's second argument must be a model, or its only tokenizer_config"
            )
        model, tokenizer_config = None, model
    module, tokenizer = load_model(
        where,
        model,
        options,
        revision=revision,
        trust_remote_code=trust_remote_code,
        adapter=adapter_path,
        lazy=lazy,
        tokenizer_config=tokenizer_config,
        model_config=model_config or {},
        progress=progress or Progress(),
    )
    return (module, tokenizer, config_of(module)) if return_config else (module, tokenizer)
