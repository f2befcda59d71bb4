"""Measure how well scores of scene descriptions rank advertisements by recall, on LAMBDA's test set."""

import argparse
import json
import re
import tempfile
from pathlib import Path

import memorability
from memorability_core.files.captions import MAX_CAPTIONS
from memorability_core.results import TARGETS
from memorability_trainer.metrics.tables import format_estimate
from tests.support.synthetic_datasets import write_labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with bs_test_q.json and bs_test_a.json.")
    data_directory = parser.parse_args().data
    advertisements, answers = (
        json.loads((data_directory / f"bs_test_{suffix}.json").read_bytes()) for suffix in "qa"
    )
    recall_by_id = {answer["question_id"]: int(answer["answer"]) / 100 for answer in answers}
    rows = []
    for advertisement in advertisements:
        scene_descriptions = re.findall(r"The scene shows (.+?)\.", advertisement["question"])[:MAX_CAPTIONS]
        advertisement_id = advertisement["question_id"]
        rows.append([advertisement_id, *[recall_by_id[advertisement_id]] * len(TARGETS), *scene_descriptions])
    with tempfile.TemporaryDirectory() as temporary_directory:
        header = ["video", *TARGETS, *(f"caption{index}" for index in range(MAX_CAPTIONS))]
        evaluation = memorability.evaluate("default", write_labels(Path(temporary_directory), rows, header))
    for metric in (evaluation.short_term, evaluation.long_term):
        formatted_rho = format_estimate(metric.spearman, metric.interval)
        print(f"{metric.target}, {metric.videos} advertisements: ρ {formatted_rho}")


if __name__ == "__main__":
    main()
