"""Tests of recipe path resolution, and that validation errors use the recipe's key and head names."""

import pytest

from memorability_core.errors import MemorabilityError
from memorability_trainer.build import load_recipe
from memorability_trainer.recipes.loader import RECIPES_DIRECTORY

HEAD_TOML = '[[heads]]\nname = "mine"\nkind = "svr"\ninputs = [{ feature = "tsn" }]\n'


@pytest.mark.parametrize("path", sorted(RECIPES_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_builtin_recipe_loads(path):
    assert load_recipe(path.stem).description


def test_extends_and_start_resolve_relative_to_recipe_file(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "first.toml").write_text('extends = "siglip"\nseed = 3\nstart = "model"\n')
    (tmp_path / "shared" / "second.toml").write_text(
        'extends = "first"\nreplace_features = { siglip = "tsn" }'
    )
    (tmp_path / "third.toml").write_text('\ufeffextends = "shared/second.toml"\r\nfolds = 2\r\n')
    recipe = load_recipe(tmp_path / "third.toml")
    assert (recipe.seed, recipe.folds, recipe.heads[0].inputs[0].feature) == (3, 2, "tsn")
    assert recipe.start == str(tmp_path / "shared" / "model")


@pytest.mark.parametrize(
    ("recipe_text", "expected_message"),
    [
        (
            HEAD_TOML.replace(" }", ", pac = 3 }"),
            'in the head "mine", in the input "tsn": there is no key `pac`. Did you mean `pca`?',
        ),
        (
            HEAD_TOML.replace(" }", ", pca = -1 }"),
            'in the input "tsn": `pca` has -1, and needs a number greater than 0.',
        ),
        (HEAD_TOML.replace('kind = "svr"', ""), 'in the head "mine": `kind` is missing.'),
        (HEAD_TOML.replace('name = "mine"', ""), "in the head number 1: `name` is missing."),
        (HEAD_TOML.replace("svr", "SVR"), "there is no kind `SVR`. Did you mean `svr`?"),
        (HEAD_TOML.replace('{ feature = "tsn" }', '"tsn"'), "`inputs` has 'tsn', and needs a table"),
        (HEAD_TOML.replace("[[heads]]", "[heads]"), "needs a list, in [ ] or under [[headings]]."),
        (HEAD_TOML.replace("tsn", "tsn@2"), "only a backbone"),
        (HEAD_TOML + "options = { C = 1 }", "in `options`: there is no key `C`. Did you mean `c`?"),
        (
            HEAD_TOML + 'options.gamma = ["wide"]',
            "`gamma` has 'wide', and needs a number or 'auto' or 'scale'.",
        ),
        (HEAD_TOML + "folds = 3", 'in the head "mine": there is no key `folds`. Choose from: name, kind'),
        ("folds = 2.5\n" + HEAD_TOML, "r.toml: `folds` has 2.5, and needs an integer."),
        (HEAD_TOML + '[fusion]\nmethod = "best"', "`fusion.method` has 'best', and needs 'equal', 'lfmax'"),
        (HEAD_TOML + "[sets.a]\nwieght = 2", "in `sets.a`: there is no key `wieght`. Did you mean `weight`?"),
        ('scale = { short = "a" }\n' + HEAD_TOML, "in `scale`, there is no target `short`"),
        (HEAD_TOML.replace(" }", ", damp_packaging = 2 }"), "`damp_packaging` needs `unlabelled` images"),
        (HEAD_TOML + 'taught_by.long_term = "other"', '"other", which is not an earlier head'),
        (HEAD_TOML + '[sets.a]\nconcept_labels = "a"', "`concept_labels` names a set of `concepts`"),
        (
            HEAD_TOML + '[screening]\nframes = "tsn"\ncaptions = "x"\nleast_cosine = 0',
            "no feature of a head `x`",
        ),
        (HEAD_TOML + HEAD_TOML, 'r.toml: two heads are named "mine".'),
        ("", "r.toml: `heads` is missing."),
        ('extends = "r"', "r.toml extends itself"),
        ('extends = "absent.toml"', "absent.toml. Give a TOML file"),
        ('extends = "upb2019-fusion"\nstart = "default"', 'needs `fusion.method` "learned"'),
    ],
)
def test_invalid_recipe_error_states_location_and_cause(tmp_path, recipe_text, expected_message):
    (tmp_path / "r.toml").write_text(recipe_text)
    with pytest.raises(MemorabilityError) as exc_info:
        load_recipe(tmp_path / "r.toml")
    assert expected_message in exc_info.value.message and exc_info.value.code == "invalid_recipe"
