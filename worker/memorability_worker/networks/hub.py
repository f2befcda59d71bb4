"""Loads Hugging Face models, validating their weights and suppressing the library's log output."""

from pathlib import Path
from typing import Any

from memorability_core.errors import ErrorCode, MemorabilityError, format_name_list


def load_model_with_missing_keys(
    class_name: str, model_directory: Path, optional_prefixes: tuple[str, ...] = ()
) -> tuple[Any, list[str]]:
    """Load the transformers class `class_name` from `model_directory`, in fp32 and evaluation mode.

    Return the model and the keys that its checkpoint lacks. Raise `MemorabilityError` if a missing key does
    not start with one of `optional_prefixes`.
    """
    import transformers

    # Loading one tower of a two-tower model would log the other tower's tensors as unused.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading_info = getattr(transformers, class_name).from_pretrained(
        model_directory, output_loading_info=True, trust_remote_code=False, use_safetensors=True
    )
    missing_keys = sorted(loading_info["missing_keys"])
    if required_keys := [key for key in missing_keys if not key.startswith(optional_prefixes)]:
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            f"The weights in {model_directory} lack {format_name_list(required_keys, 5)}.",
        )
    return model.float().eval(), missing_keys


def load_pretrained_model(class_name: str, model_directory: Path) -> Any:
    """Load the transformers class `class_name` from `model_directory`, requiring all of its weights."""
    return load_model_with_missing_keys(class_name, model_directory)[0]
