"""Loading of model bundles: directories with a JSON manifest and safetensors, and no executable code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Discriminator, Field, Tag, ValidationError

from memorability_core.bundles import BundleFiles, ManifestHeader, create_invalid_bundle_error
from memorability_core.feature_specs import MODALITIES, Modality
from memorability_core.results import Notice, Target
from memorability_scorer.gates import GatedPredictor
from memorability_scorer.heads import HeadOutputs, OutputKey
from memorability_scorer.metrics import Metric, SpearmanDifference
from memorability_scorer.out_of_distribution import OutOfDistributionDetector
from memorability_scorer.predictor import Prediction, Predictor
from memorability_scorer.screening import CaptionMatcher, screen_input
from memorability_scorer.sources import InputFeatures
from memorability_scorer.tensors import Tensor, TensorContext

TENSORS_FILENAME = "heads.safetensors"
_MAX_CACHED_MANIFESTS = 8


class ReferenceDistribution(BaseModel, frozen=True):
    """Evenly spaced score `quantiles` of the dataset `name`, from which percentiles are interpolated.

    The scores are of unlabeled or held-out examples.
    """

    name: str
    quantiles: Tensor


def _get_predictor_tag(predictor: object) -> str:
    """Return the union tag of `predictor`, a dict or a model: "gated" if it has gates, otherwise "plain"."""
    gates = predictor.get("gates") if isinstance(predictor, dict) else getattr(predictor, "gates", None)
    return "gated" if gates else "plain"


class Manifest(ManifestHeader, frozen=True):
    """A bundle's predictor, input checks and validation metrics. The fields are stored JSON keys.

    `familiarity` is the out-of-distribution detector, and `predictor` is stored as `system`.
    """

    credits: list[str] = []
    validation: str = ""
    metrics: list[Metric] = []
    gains: list[SpearmanDifference] = []  # Spearman differences from the base bundle.
    # Number of excluded labels. Their names are omitted because bundles are distributed.
    left_out_count: int = 0
    references: dict[Target, ReferenceDistribution] = {}
    familiarity: OutOfDistributionDetector = OutOfDistributionDetector()
    caption_match: CaptionMatcher | None = None
    # Fingerprints of the training inputs. None if unknown: in format 1, and after `convert`.
    trained_on: Tensor | None = None
    predictor: Annotated[
        Annotated[Predictor, Tag("plain")] | Annotated[GatedPredictor, Tag("gated")],
        Discriminator(_get_predictor_tag),
    ] = Field(alias="system")
    start: "Manifest | None" = None  # The base bundle, whose scores are inputs to this bundle's fusions.

    def predict(self, inputs: Sequence[InputFeatures]) -> dict[Target, Prediction]:
        """Screen `inputs` and return their predictions by target.

        A target that only the base bundle was trained on gets the base bundle's prediction.
        """
        inputs = [screen_input(input_features, self.caption_match)[0] for input_features in inputs]
        if self.start is None:
            return self.predictor.predict(inputs, {})
        base_outputs = self.start.predict_by_modality(inputs)
        predictions = self.predictor.predict(inputs, base_outputs)
        if all(key.target in predictions for key in base_outputs):
            return predictions
        return self.start.predict(inputs) | predictions

    def get_warnings(self, input_features: InputFeatures) -> list[Notice]:
        """Return the out-of-distribution warnings for `input_features`, which must already be screened.

        A caption that matches the frames is not checked, because a match is valid in any language.
        """
        is_matched = self.caption_match and self.caption_match.compute_match_mask(input_features) is not None
        return self.familiarity.get_warnings(
            self._select_modality(input_features, "video") if is_matched else input_features
        )

    def _select_modality(self, input_features: InputFeatures, modality: Modality) -> InputFeatures:
        """Return the part of `input_features` that belongs to `modality`."""
        names = {spec.name for spec in self.features if spec.modality == modality}
        features = {name: input_features.features[name] for name in names & input_features.features.keys()}
        return InputFeatures(features, input_features.captions if modality == "caption" else ())

    def get_output_key(self, modality: Modality, target: Target) -> OutputKey:
        """Return the key under which a stacked bundle reads this bundle's `target` score for `modality`."""
        return OutputKey(f"{self.name} on the {modality}", target)

    def predict_by_modality(self, inputs: Sequence[InputFeatures]) -> HeadOutputs:
        """Return the video-only and caption-only scores of `inputs`, for a stacked bundle's fusions."""
        outputs = {}
        for modality in MODALITIES:
            modality_inputs = [self._select_modality(input_features, modality) for input_features in inputs]
            for target, prediction in self._predict_single_modality(modality, modality_inputs).items():
                outputs[self.get_output_key(modality, target)] = prediction.scores
        return outputs

    def _predict_single_modality(
        self, modality: Modality, inputs: list[InputFeatures]
    ) -> dict[Target, Prediction]:
        """Return the predictions for screened `inputs` that contain only `modality`.

        Unlike `predict`, which triples the call count at each stacking level, this calls each base bundle
        once.
        """
        if self.start is None:
            return self.predictor.predict(inputs, {})
        base_predictions = self.start._predict_single_modality(modality, inputs)
        base_outputs = {
            self.start.get_output_key(output_modality, target): prediction.scores
            * (1 if output_modality == modality else np.nan)
            for output_modality in MODALITIES
            for target, prediction in base_predictions.items()
        }
        return base_predictions | self.predictor.predict(inputs, base_outputs)


@dataclass(frozen=True)
class Bundle:
    """A loaded model: its parsed `manifest`, including tensors, and the `files` that it was read from."""

    manifest: Manifest
    files: BundleFiles


_manifest_cache: dict[str, Manifest] = {}


def load_bundle(files: BundleFiles) -> Bundle:
    """Load the bundle in `files`, caching the parsed manifest by bundle id.

    Raise `MemorabilityError` with code `invalid_bundle` if the manifest fails validation.
    """
    if (manifest := _manifest_cache.get(files.id)) is None:
        tensor_context = TensorContext(safetensors.numpy.load(files.read_file(TENSORS_FILENAME)))
        try:
            manifest = Manifest.model_validate_json(files.manifest_bytes, context=tensor_context)
        except ValidationError as error:
            raise create_invalid_bundle_error(
                f"has an invalid manifest field at {'.'.join(map(str, error.errors()[0]['loc']))}"
            ) from error
        if len(_manifest_cache) >= _MAX_CACHED_MANIFESTS:
            _manifest_cache.clear()
        _manifest_cache[files.id] = manifest
    return Bundle(manifest, files)
