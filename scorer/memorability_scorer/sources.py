"""The features of one input, and the selection of feature rows for a head."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.features import MAIN_PART, Features
from memorability_scorer.tensors import l2_normalize

WORDS_FEATURE_NAME = "words"  # The pseudo-feature that consists of the caption text.
MAX_CAPTION_TOKENS = 20


@dataclass(frozen=True)
class InputFeatures:
    """The extracted `features` of one input, keyed by feature name, and the text of its `captions`."""

    features: Mapping[str, Features]
    captions: tuple[str, ...] = ()


def split_words(caption: str) -> list[str]:
    """Return the lowercase alphanumeric tokens of `caption`."""
    return re.findall(r"[^\W_]+", caption.lower())


class Vocabulary(BaseModel, frozen=True):
    """A word tokenizer. `words` is space-separated, in descending frequency. Token ids start at 1."""

    words: str

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return {word: token_id for token_id, word in enumerate(self.words.split(), 1)}

    def encode_captions(self, captions: Sequence[str]) -> Array:
        """Return the token ids of `captions`, with shape (captions, `MAX_CAPTION_TOKENS`).

        As in Keras, unknown words are dropped, and each row is truncated or zero-padded at the start.
        """
        rows = np.zeros((len(captions), MAX_CAPTION_TOKENS))
        for row, caption in zip(rows, captions, strict=True):
            token_ids = [self.token_ids[word] for word in split_words(caption) if word in self.token_ids]
            token_ids = token_ids[-MAX_CAPTION_TOKENS:]
            row[MAX_CAPTION_TOKENS - len(token_ids) :] = token_ids
        return rows

    def compute_known_word_fraction(self, captions: Sequence[str]) -> float:
        """Return the fraction of words in `captions` that are in the vocabulary, or 0 for no words."""
        words = split_words(" ".join(captions))
        return sum(word in self.token_ids for word in words) / max(1, len(words))


class FeatureSource(BaseModel, frozen=True):
    """One block of a head's input columns: a `part` of a `feature`, or token ids if `vocabulary` is set.

    `unit` enables L2 normalization of each row.
    """

    feature: str
    part: str = MAIN_PART
    averaged: bool = False  # Average the rows, for a head trained on exported features, which are row means.
    unit: bool = False
    vocabulary: Vocabulary | None = None

    def get_rows(self, input_features: InputFeatures) -> Array | None:
        """Return this source's matrix for `input_features`, or None if its feature or captions are absent.

        Raise `MemorabilityError` if the feature has no part named `part`.
        """
        if self.vocabulary:
            return (
                self.vocabulary.encode_captions(input_features.captions) if input_features.captions else None
            )
        if self.feature not in input_features.features:
            return None
        parts = input_features.features[self.feature].parts
        if self.part not in parts:
            raise MemorabilityError(
                ErrorCode.INVALID_RECIPE,
                f"The feature {self.feature} has no part {self.part!r}. Available parts: {', '.join(parts)}.",
            )
        rows = parts[self.part].astype(np.float64)
        rows = rows.mean(0, keepdims=True) if self.averaged else rows
        return l2_normalize(rows) if self.unit else rows


def gather_rows(
    sources: Sequence[FeatureSource], inputs: Sequence[InputFeatures], per_row: bool
) -> tuple[list[Array], Array]:
    """Return one matrix per item of `sources`, and the index in `inputs` that each row comes from.

    An input that lacks any source contributes no rows. An input's rows are averaged into one if `per_row` is
    false or its sources differ in row count. The list is empty if no input contributes.
    """
    matrices_by_input, input_indices = [], []
    for input_index, input_features in enumerate(inputs):
        matrices = [rows for source in sources if (rows := source.get_rows(input_features)) is not None]
        if len(matrices) < len(sources):
            continue
        if not per_row or len({len(rows) for rows in matrices}) > 1:
            matrices = [rows.mean(0, keepdims=True) for rows in matrices]
        matrices_by_input.append(matrices)
        input_indices += [input_index] * len(matrices[0])
    matrices_by_source = [np.concatenate(matrices) for matrices in zip(*matrices_by_input, strict=True)]
    return matrices_by_source, np.array(input_indices, int)
