"""The files that travel with a model's weights."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from mlxq.formats.folder import Folder
from mlxq.formats.text import read_text

TOKENIZER_PATTERNS = (
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "*.model", "*.tiktoken", "*.spm"),
    *("vocab.json", "vocab.txt", "*_vocab_*.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "added_tokens.json", "special_*", "chat_template.*")
LICENCE_PATTERNS = (
    *(f"{word}*" for word in ("license", "licence", "notice", "copying", "use_policy")),
    *("*[-_]license*", "third_party_notices*"),
)
_TOP_PATTERNS = (
    *(*TOKENIZER_PATTERNS, *LICENCE_PATTERNS, "generation_config.json", "*processor_config.json"),
    "normalizer.json",
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
_NESTED_PATTERNS = (
    "additional_chat_templates/*.jinja",
    *(f"[0-9]*_{module}/config.json" for module in ("pooling", "dense")),
)
_CODE_CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_companion(name: str) -> bool:
    patterns = _NESTED_PATTERNS if "/" in name else _TOP_PATTERNS
    return matches(name, patterns) and not name.endswith((".py", ".safetensors"))


def code_files(folder: Folder, config: dict[str, Any]) -> set[str]:
    """Find the Python files that the configs point to, and those that they import. None is run."""
    configs = [config, *(folder.json(name) for name in _CODE_CONFIGS if name in folder.names)]
    pointers = str([each.get("auto_map") for each in configs])
    wanted = [f"{module}.py" for module in re.findall(r"(\w+)\.\w+'", pointers)]
    wanted.append(config.get("model_file", ""))
    files = set()
    while wanted:
        name = wanted.pop()
        if name in folder.names and name not in files:
            files.add(name)
            imports = re.findall(r"from\s+\.(?:\s+import\s+)?(\w+)", read_text(folder.path(name)))
            wanted += [f"{module}.py" for module in imports]
    return files


def companion_files(folder: Folder, config: dict[str, Any]) -> list[str]:
    return sorted({*filter(is_companion, folder.names), *code_files(folder, config)})


def read_companion(folder: Folder, name: str) -> bytes:
    """Read a file, less any byte order mark, which stock loaders reject or take for text."""
    content = folder.path(name).read_bytes()
    return content.removeprefix(BOM_UTF8) if name.endswith((".json", ".jinja")) else content


def has_vocabulary(names: Iterable[str]) -> bool:
    """Whether these files hold a tokenizer, and not just its settings."""
    tokenizer_files = (
        name for name in names if "/" not in name and matches(name, TOKENIZER_PATTERNS)
    )
    return not all(matches(name, _TOKENIZER_SETTINGS) for name in tokenizer_files)


def tokenizer_of(folder: Folder) -> dict[str, bytes]:
    """Read a folder's tokenizer files, if they include a vocabulary."""
    names = [name for name in folder.names if "/" not in name and matches(name, TOKENIZER_PATTERNS)]
    if not has_vocabulary(names):
        return {}
    return {name: read_companion(folder, name) for name in names}


def with_tokenizer(files: dict[str, bytes], tokenizer: dict[str, bytes]) -> dict[str, bytes]:
    """Swap in another tokenizer, if one is given. A chat template stays unless it has one."""
    if not tokenizer:
        return files
    has_template = b'"chat_template"' in tokenizer.get("tokenizer_config.json", b"")
    has_template |= any(name.startswith("chat_template") for name in tokenizer)
    old = {name for name in files if matches(name, TOKENIZER_PATTERNS)}
    old -= {name for name in old if name.startswith("chat_template") and not has_template}
    return {name: content for name, content in files.items() if name not in old} | tokenizer
