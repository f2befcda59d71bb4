"""Tests of label and caption parsing across common file formats."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorability_core.errors import MemorabilityError
from memorability_core.files.captions import match_captions, normalize_caption, parse_captions
from memorability_core.files.tables import format_csv
from memorability_trainer.data.readers import read_dataset
from memorability_trainer.data.readers.organizer_features import read_organizer_features

pytestmark = pytest.mark.main_path


def write_files(root, **files):
    """Write `files`, which maps relative paths to text or bytes, under `root`, and return `root`."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


@pytest.mark.parametrize(
    "text",
    [
        "video,short_term,long_term\na.mp4,0.9,0.5\nb.mp4,0.25,\n",
        "\ufeffVideo;Short-Term;Long Term\r\na.mp4;0,9;0,5\r\n;;\r\nb.mp4;0,25;NA\r\n",
        "Study 3, spring\n\nFILE\tlong_term\tshort_term\n A.MP4 \t50%\t90%\n\nb\t\t.25",
        'sep=,\n"video", "short_term", "long_term",,\n"a.mp4", "0.9", "0.5",,\nb.mp4,2.5E-1\n',
    ],
)
def test_labels_parse_identically_across_table_formats(tmp_path, text):
    samples = read_dataset(write_files(tmp_path, **{"labels.csv": text, "v/a.mp4": "", "v/b.mp4": ""}))
    assert [(s.video_paths[0].name, s.labels) for s in samples] == [
        ("a.mp4", {"short_term": 0.9, "long_term": 0.5}),
        ("b.mp4", {"short_term": 0.25}),
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("video,short_term\na,0.5\nb,0.5\nA,0.6\n", "more than once: A, a"),
        ("video,short_term\na,high\n", "line 2: 'high' is not a number"),
        ("video,short_term\na,0,5\n", "line 2: more cells than the header"),
        ("a,0.5\nb,0.6\n", "header has `video`"),
        ("video,short_term\na,0.5\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, text, expected_message):
    with pytest.raises(MemorabilityError, match=expected_message):
        read_dataset(write_files(tmp_path, **{"labels.csv": text}))


VIDEOMEM_HEADER = "\ufeffvideo,short-term_memorability,nb_short-term_annotations,"
VIDEOMEM_HEADER += "long-term_memorability,nb_long-term_annotations\r\n"


def test_videomem_layout_provides_videos_captions_and_viewer_counts(tmp_path):
    files = {
        "ground-truth/ground-truth_dev-set.csv": VIDEOMEM_HEADER
        + "10,0.95,34,0.9,10\r\nvideo100.webm,0.8,33,0.6,9\r\n",
        "dev-set_video-captions.txt": "video10.webm\tcouple-relaxing\nvideo100.webm\ta-cute-dog\n",
        "sources/video10.webm": "",
    }
    first, second = read_dataset(write_files(tmp_path, **files))
    assert (first.video_paths[0].name, first.captions, first.viewer_counts["long_term"]) == (
        "video10.webm",
        ("couple relaxing",),
        10,
    )
    assert (second.video_paths, second.labels["long_term"]) == ((), 0.6)


def test_directory_with_development_and_test_labels_is_rejected(tmp_path):
    write_files(
        tmp_path,
        **{
            f"ground-truth_{split}-set.csv": f"{VIDEOMEM_HEADER}{split},0.9,1,0.8,1"
            for split in ("dev", "test")
        },
    )
    with pytest.raises(MemorabilityError, match="different sets"):
        read_dataset(tmp_path)
    assert [sample.name for sample in read_dataset(tmp_path / "ground-truth_dev-set.csv")] == ["dev"]


def test_memento_layout_has_multiple_captions_and_no_long_term_label(tmp_path):
    files = {
        "train_scores.csv": "video_id,scores_raw_short_term,scores_normalized_short_term\n7,0.8,0.7\n",
        "train_text_descriptions.csv": "video_id,video_url,description_0,description_1\n7,u,a cat,the cat\n",
    }
    (sample,) = read_dataset(write_files(tmp_path, **files))
    assert (sample.labels, sample.captions) == ({"short_term": 0.8}, ("a cat", "the cat"))


@pytest.mark.parametrize(
    ("name", "expected_count"), [("trecvid", 1261), ("bold_moments", 818), ("lnsim", 1982)]
)
def test_public_dataset_loads_expected_sample_count(sample_data_directory, name, expected_count):
    assert (
        sum(
            bool(sample.captions or sample.video_paths)
            for sample in read_dataset(sample_data_directory / name)
        )
        == expected_count
    )


def test_organizer_feature_files_parse_in_dense_and_sparse_formats(tmp_path):
    files = {
        f"features/Aesthetic_feat_{part}/video3.txt": ",".join([n] * 109)
        for part, n in (("mean", "1"), ("median", "2"))
    }
    files |= {"features/HMP/video3.txt": "1:0.5 6075:0.25"}
    files |= {f"features/InceptionV3/video3-{frame}.txt": f"0:{frame} 999:1" for frame in (0, 56, 112)}
    write_files(tmp_path, **files)
    features, missing_features = read_organizer_features(
        tmp_path, "aesthetic", ["video3.webm", "video4.webm"]
    )
    assert (features.parts["mean"].sum(), features.parts["median"].sum(), missing_features) == (
        109,
        218,
        None,
    )
    assert read_organizer_features(tmp_path, "hmp", ["3"])[0].parts["main"][0, [0, -1]].tolist() == [
        0.5,
        0.25,
    ]
    assert np.mean(read_organizer_features(tmp_path, "inceptionv3", ["3"])[0].parts["main"][:, 0]) == 56


@pytest.mark.parametrize(
    "text",
    [
        'a.mp4\tA dog, "Rex"\nb.mp4\ta-small-cat\n',
        'My captions\r\n\r\na.mp4\t"A dog, ""Rex"""\t\r\n\t\t\r\nb.mp4\ta small  cat',
        'Caption;File name\n"A dog, ""Rex""";a.mp4\na small cat;b.mp4\n',
        'a.mp4,"A dog, ""Rex"""\nb.mp4,a small cat\n',
        'A dog, "Rex"\ta.mp4\na small cat\tb.mp4\n',
    ],
)
def test_captions_parse_identically_across_file_formats(text):
    assert parse_captions(text, "c") == {"a.mp4": ['A dog, "Rex"'], "b.mp4": ["a small cat"]}


@pytest.mark.parametrize("text", ["a.mp4\ta dog\tchecked\n", "video_id,video_url\n7,http://example.org/7\n"])
def test_ambiguous_caption_columns_are_rejected(text):
    with pytest.raises(MemorabilityError, match="line 1: the caption column is ambiguous"):
        parse_captions(text, "c")


def test_caption_name_that_matches_two_videos_is_rejected():
    with pytest.raises(MemorabilityError, match="could be"):
        match_captions({"a.mp4": ["x"]}, ["one/a.mp4", "two/a.mp4"], "c")
    assert match_captions({"two/a": ["x", "y"]}, ["one/a.mp4", "two/a.mp4"], "c") == {"two/a.mp4": "x\ny"}


@given(st.text(max_size=19))
def test_normalize_caption_is_idempotent(text):
    assert normalize_caption(normalize_caption(text)) == normalize_caption(text)


@given(st.text('=+-@\t\r\n ,"a1', min_size=1))
def test_format_csv_escapes_formulas_but_not_negative_numbers(text):
    ((text_cell, numeric_cell),) = csv.reader(io.StringIO(format_csv([[text, -0.5]]), newline=""))
    assert (
        text_cell in (text, f"'{text}")
        and not text_cell.lstrip().startswith(tuple("=+-@"))
        and float(numeric_cell) == -0.5
    )
