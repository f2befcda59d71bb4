"""Caption tokenizers that produce the same token ids as transformers, which takes seconds to import."""

__lazy_modules__ = ["sentencepiece", "tokenizers"]

import json
import re
import string
from collections.abc import Callable
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor

from memorability_core.errors import ErrorCode, MemorabilityError

Tokenizer = Callable[[str], list[int]]
_PUNCTUATION_REMOVAL_TABLE = str.maketrans("", "", string.punctuation)
_EOS_TOKEN, _UNKNOWN_TOKEN = "</s>", "<unk>"


def load_tokenizer(model_directory: Path, token_count: int) -> Tokenizer:
    """Return a thread-safe tokenizer that truncates or pads each caption to `token_count` token ids.

    Raise `MemorabilityError` if `model_directory` has no readable tokenizer.
    """
    try:
        if (model_directory / "spiece.model").exists():
            return _load_siglip_tokenizer(model_directory, token_count)
        if (model_directory / "tokenizer.model").exists():
            return _load_gemma_tokenizer(model_directory, token_count)
        return _load_json_tokenizer(model_directory, token_count)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID, f"{model_directory} has no readable tokenizer."
        ) from error


def _load_siglip_tokenizer(model_directory: Path, token_count: int) -> Tokenizer:
    """Return SigLIP's tokenizer, loaded from spiece.model.

    The model's tokenizer.json is not used, because it normalizes text differently from training.
    """
    processor = SentencePieceProcessor(model_proto=(model_directory / "spiece.model").read_bytes())
    eos_id = processor.piece_to_id(_EOS_TOKEN)
    # Text is encoded after an <unk> prefix, so that SentencePiece does not insert a word boundary before it.
    prefix_length = len(processor.encode(_UNKNOWN_TOKEN))

    def tokenize_caption(caption: str) -> list[int]:
        token_ids: list[int] = []
        parts = re.split(f"({_EOS_TOKEN}|{_UNKNOWN_TOKEN})", "▁" + caption.replace("▁", " "))
        for index, part in enumerate(parts):
            if index % 2:
                token_ids.append(processor.piece_to_id(part))
            else:
                normalized_text = " ".join(part.lower().translate(_PUNCTUATION_REMOVAL_TABLE).split())
                token_ids += processor.encode(_UNKNOWN_TOKEN + normalized_text)[prefix_length:]
        return (token_ids[: token_count - 1] + [eos_id] * token_count)[:token_count]

    return tokenize_caption


def _load_gemma_tokenizer(model_directory: Path, token_count: int) -> Tokenizer:
    """Return SigLIP 2's Gemma tokenizer, which lowercases captions to match the training data."""
    processor = SentencePieceProcessor(model_proto=(model_directory / "tokenizer.model").read_bytes())
    suffix_ids = [processor.eos_id(), *[processor.pad_id()] * token_count]
    return lambda caption: (processor.encode(caption.lower())[: token_count - 1] + suffix_ids)[:token_count]


def _load_json_tokenizer(model_directory: Path, token_count: int) -> Tokenizer:
    """Return the tokenizer that tokenizer.json in `model_directory` defines."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    pad_token = json.loads((model_directory / "tokenizer_config.json").read_bytes())["pad_token"]
    pad_token = pad_token if isinstance(pad_token, str) else pad_token["content"]
    tokenizer.enable_truncation(token_count)
    tokenizer.enable_padding(length=token_count, pad_token=pad_token, pad_id=tokenizer.token_to_id(pad_token))
    return lambda caption: tokenizer.encode(caption).ids
