"""Locates and parses recipe files, and resolves `extends` and `replace_features`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memorability_core.bundles import MODELS_DIRECTORY, AnyPath, list_builtin_bundles
from memorability_core.files.tables import read_text
from memorability_trainer.recipes.errors import create_recipe_error, validate_table
from memorability_trainer.recipes.schema import Recipe

RECIPES_DIRECTORY = MODELS_DIRECTORY / "recipes"


def _find_recipe_path(name: str, base_directory: Path) -> Path:
    """Return the path of the shipped recipe `name`, or else of the file `name`.

    A relative path is resolved against `base_directory` first, then against the working directory. Raise
    `MemorabilityError` if no file matches.
    """
    shipped_paths = {path.stem: path for path in sorted(RECIPES_DIRECTORY.glob("*.toml"))}
    candidate_paths = (
        [shipped_paths[name]]
        if name in shipped_paths
        else [base_directory / name, base_directory / f"{name}.toml", Path(name)]
    )
    if existing_paths := [path for path in candidate_paths if path.is_file()]:
        return existing_paths[0]
    raise create_recipe_error(
        f"There is no recipe {base_directory / name}. "
        f"Give a TOML file, or one of: {', '.join(shipped_paths)}."
    )


def _read_recipe_values(
    name: str, base_directory: Path, descendant_paths: tuple[Path, ...]
) -> dict[str, Any]:
    """Parse the recipe `name`, and return its expanded values.

    `descendant_paths` are the recipes that extend it. Raise `MemorabilityError` if they form a cycle, or if
    the file is not valid TOML.
    """
    if (path := _find_recipe_path(name, base_directory)).resolve() in descendant_paths:
        raise create_recipe_error(f"{path.name} extends itself through {descendant_paths[-1].name}.")
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise create_recipe_error(f"{path.name} is not valid TOML: {error}.") from error
    return _expand_recipe_values(values, path.name, path.parent, (*descendant_paths, path.resolve()))


def _expand_recipe_values(
    values: dict[str, Any], recipe_name: str, base_directory: Path, descendant_paths: tuple[Path, ...]
) -> dict[str, Any]:
    """Return `values` with `extends` and `replace_features` applied, and `start` under `base_directory`.

    A `start` that is absolute or names a shipped bundle is not relative to `base_directory`.
    """
    if isinstance(start := values.get("start"), str) and start not in list_builtin_bundles():
        values["start"] = str(base_directory / Path(start).expanduser())
    if "extends" in values:
        values = _read_recipe_values(str(values.pop("extends")), base_directory, descendant_paths) | values
    replacements = values.pop("replace_features", {})
    if not isinstance(replacements, dict):
        raise create_recipe_error(
            f"{recipe_name}: `replace_features` has {replacements!r:.60}, and needs a table, "
            'such as { siglip = "siglip_fast" }.'
        )
    return _replace_feature_names(values, replacements)


def _replace_feature_names(value: Any, replacements: dict[str, str]) -> Any:
    """Return a copy of `value` in which feature names are mapped through `replacements`, recursively."""
    if isinstance(value, list):
        return [_replace_feature_names(item, replacements) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: replacements.get(str(item), item)
        if key in ("feature", "bridge", "frames", "captions")
        else _replace_feature_names(item, replacements)
        for key, item in value.items()
    }


def read_recipe(recipe: AnyPath | Mapping[str, Any], **overrides: object) -> tuple[Recipe, str]:
    """Return the validated `recipe` and its name for error messages. Head options are not validated here.

    Each value in `overrides` that is not None replaces the recipe key of the same name.
    """
    if isinstance(recipe, Mapping):
        recipe_name, values = "The recipe", _expand_recipe_values(dict(recipe), "The recipe", Path(), ())
    else:
        recipe_name, values = Path(recipe).name, _read_recipe_values(os.fspath(recipe), Path(), ())
    parsed_recipe = validate_table(
        Recipe, values | {key: value for key, value in overrides.items() if value is not None}, recipe_name
    )
    return parsed_recipe, recipe_name
