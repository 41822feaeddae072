"""Finding, checking and generating tokenizers."""

import shutil
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.policy import Source, find_folder
from vla_rl.storage import user_path
from vla_rl_policies.lerobot.checkpoint import TOKENIZE, LeRobotCheckpoint

_OPENPI = "paligemma_tokenizer.model"  # SentencePiece's own file, which openpi and RLinf download
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", _OPENPI)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)


def tokenizer_source(setting: str | None, checkpoint: LeRobotCheckpoint, fallback: str | None = None) -> Source:
    """Choose `policy.tokenizer`, else the checkpoint's own copy, else `fallback`, else the one that it names."""
    advice = checkpoint.family.tokenizer_advice
    named = checkpoint.preprocessor.settings(TOKENIZE).get("tokenizer_name")
    own = str(checkpoint.folder / named) if named and (checkpoint.folder / named).is_dir() else None
    if not (name := setting or own or fallback or named):
        raise InputError(f"{checkpoint.name} names no tokenizer. {advice}")
    if (file := user_path(name)).name == _OPENPI and file.is_file():
        name = str(file.parent)
    return Source("tokenizer", "the tokenizer", name, TOKENIZER_FILES, advice)


def find_tokenizer(setting: str | None, checkpoint: LeRobotCheckpoint, fallback: str | None = None) -> Path:
    source = tokenizer_source(setting, checkpoint, fallback)
    return tokenizer_folder(source.path, source.advice)


def tokenizer_folder(name: str, advice: str) -> Path:
    """Return the folder `name`, or download the tokenizer's files from that Hub repository."""
    folder = find_folder(name, TOKENIZER_FILES, advice)
    if not any((folder / file).is_file() for file in _VOCABULARIES):
        raise InputError(f"'{name}' has neither {' nor '.join(_VOCABULARIES)}. {advice}")
    return folder


def load_tokenizer(folder: Path, advice: str) -> Any:
    from transformers import AutoTokenizer

    try:
        if (folder / _OPENPI).is_file() and not (folder / "tokenizer_config.json").is_file():
            tokenizer = _from_sentencepiece(folder / _OPENPI)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # the Rust tokenizers raise a bare Exception
        cause = " ".join(str(error).split())[:160]
        raise InputError(f"The tokenizer in {folder} cannot be read ({cause}). {advice}") from error
    if tokenizer.pad_token_id is None:
        raise InputError(f"The tokenizer in {folder} has no padding token, so it is not the policy's. {advice}")
    return tokenizer


def _from_sentencepiece(file: Path) -> Any:
    """Load PaliGemma's tokenizer, which starts every prompt with its BOS token."""
    from transformers import GemmaTokenizer

    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(file, Path(folder, "tokenizer.model"))  # transformers seeks it by this name
        return GemmaTokenizer.from_pretrained(folder, local_files_only=True, add_bos_token=True)


def check_tokenizer(
    tokenizer: Any, prompts: Sequence[Sequence[int]], vocabulary: int, length: int, spec: EnvSpec
) -> tuple[str, ...]:
    """Check each task's prompt against a model of `vocabulary` embeddings and `length` tokens. Returns caveats."""
    # PaliGemma's own tokenizer is one token larger than its model, so the sizes cannot be compared exactly.
    highest = max(tokenizer.pad_token_id, *(token for prompt in prompts for token in prompt))
    if highest >= vocabulary:
        raise InputError(
            f"The tokenizer gives token {highest}, and the model embeds only {vocabulary}. "
            "Give policy.tokenizer= the one that the checkpoint was trained with."
        )
    caveats = []
    if len(tokenizer) < 0.9 * vocabulary:
        caveats.append(
            f"The tokenizer has {len(tokenizer)} tokens and the model embeds {vocabulary}: "
            "they were probably not trained together."
        )
    if long := [task.name for task, prompt in zip(spec.tasks, prompts, strict=True) if len(prompt) > length]:
        caveats.append(
            f"The checkpoint was trained on prompts of at most {length} tokens. It is given longer ones, whole, in: "
            f"{', '.join(dict.fromkeys(long))}."
        )
    return tuple(caveats)


def write_letter_tokenizer(folder: Path, **special: str) -> None:
    """Write a tokenizer of letter pairs for a random model. It can spell any instruction.

    `special` names further tokens, such as `image_token`.
    """
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = string.ascii_lowercase
    pieces = [*letters, *string.digits, *string.punctuation, *(a + b for a in letters for b in letters)]
    tokens = ["<pad>", "<bos>", "<unk>", "\n", *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>", unk_token="<unk>", **special
    ).save_pretrained(folder)
