"""The head registry. Each module in `FEATURE_HEAD_KINDS` defines `Options` and a `fit` function.

`fit(training_data, x, options)` returns a regressor for the preprocessed feature matrix `x`.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from memorability_scorer.sources import WORDS_FEATURE_NAME
from memorability_trainer.recipes.errors import create_recipe_error, format_unknown_name, validate_table
from memorability_trainer.recipes.schema import HeadRecipe, SourceRecipe

FEATURE_HEAD_KINDS = ("svr", "kernel_ridge", "ridge", "ann", "rnn")
FINE_TUNED_KIND = "finetune"  # Trained on pixels rather than on feature rows. See `training.heads`.


def import_head_module(kind: str) -> ModuleType:
    return import_module(f"{__name__}.{kind}")


def parse_head_options(head: HeadRecipe, recipe_name: str = "The recipe") -> Any:
    """Validate the kind, inputs and options of `head`, and return the `Options` instance of its kind.

    Raise `invalid_recipe` with a message that starts with `recipe_name`.
    """
    context, kinds = f'{recipe_name}, in the head "{head.name}"', [*FEATURE_HEAD_KINDS, FINE_TUNED_KIND]
    if head.kind not in kinds:
        raise create_recipe_error(f"{context}: {format_unknown_name('kind', head.kind, kinds)}")
    if head.kind == FINE_TUNED_KIND and not head.inputs[0].feature.startswith("frames_"):
        raise create_recipe_error(
            f"{context}: `finetune` requires a key frame input, such as frames_second5; "
            f"got {head.inputs[0].feature!r}."
        )
    if head.kind == "rnn" and head.inputs != [SourceRecipe(feature=WORDS_FEATURE_NAME)]:
        raise create_recipe_error(
            f'{context}: `rnn` requires exactly inputs = [{{ feature = "{WORDS_FEATURE_NAME}" }}].'
        )
    return validate_table(import_head_module(head.kind).Options, head.options, f"{context}, in `options`")
