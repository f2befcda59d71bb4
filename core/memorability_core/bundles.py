"""Access to a model bundle's files, and the manifest fields that all roles read."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import NAME_PATTERN, FeatureSpec
from memorability_core.store import Store
from memorability_core.tasks import Task
from memorability_core.versioning import VersionedRecord

AnyPath = str | os.PathLike[str]
MANIFEST_FILENAME = "manifest.json"
MODEL_CARD_FILENAME = "README.md"
PREDICTIONS_FILENAME = "predictions.csv"
_PACKAGE_DIRECTORY = Path(__file__).parent
# The models directory is inside this package in a wheel, and at the repository root in a checkout.
MODELS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "models"
    if (_PACKAGE_DIRECTORY / "models").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "models"
)


class ManifestHeader(VersionedRecord, frozen=True):
    """The manifest fields that all roles read. The scorer parses the remaining fields.

    `reads_words` is true if the model uses the caption text directly, without an extractor. `sha256` maps the
    name of each hashed bundle file to its digest.
    """

    name: str
    features: list[FeatureSpec]
    reads_words: bool = False
    sha256: dict[Annotated[str, Field(pattern=NAME_PATTERN)], str] = {}
    description: str = ""


def list_builtin_bundles() -> dict[str, Path]:
    """Return the directory of each bundle that is distributed with the package, by bundle name."""
    return {path.parent.name: path.parent for path in MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILENAME}")}


def get_network_filename(spec: FeatureSpec) -> str:
    """Return the filename, within a bundle, of the fine-tuned network weights for `spec`."""
    return f"{spec.name}.safetensors"


def create_invalid_bundle_error(problem: str) -> MemorabilityError:
    """Return an `invalid_bundle` error. `problem` completes the sentence "The bundle ..."."""
    return MemorabilityError(
        ErrorCode.INVALID_BUNDLE, f"The bundle {problem}. Copy all of its files, or train it again."
    )


def create_missing_input_error(required_input: str) -> MemorabilityError:
    """Return a `missing_input` error that names `required_input`, such as "a caption"."""
    return MemorabilityError(
        ErrorCode.MISSING_INPUT, f"This model needs {required_input}. Add it, or choose another model."
    )


class BundleFiles:
    """Hash-verified access to the files of one bundle, in a local `directory` or in the store.

    `id` is a prefix of the manifest's SHA-256, and the manifest lists the SHA-256 of each file that is read.
    """

    def __init__(self, read_bytes: Callable[[str], bytes | None], directory: Path | None = None) -> None:
        self._read_bytes = read_bytes
        self.directory = directory
        self.manifest_bytes = read_bytes(MANIFEST_FILENAME) or b""
        try:
            self.manifest = ManifestHeader.model_validate_json(self.manifest_bytes)
        except ValidationError as error:
            raise create_invalid_bundle_error(f"has no readable {MANIFEST_FILENAME}") from error
        self.id = hashlib.sha256(self.manifest_bytes).hexdigest()[:16]

    @classmethod
    def from_name_or_path(cls, name_or_path: AnyPath) -> "BundleFiles":
        """Open the built-in bundle or directory `name_or_path`. Raise `unknown_model` if it is neither."""
        name_or_path = os.fspath(name_or_path)
        builtin_bundles = list_builtin_bundles()
        directory = builtin_bundles.get(name_or_path, Path(name_or_path).expanduser())
        if not directory.is_dir():
            raise MemorabilityError(
                ErrorCode.UNKNOWN_MODEL,
                f"There is no bundle {name_or_path}. "
                f"Pass a bundle directory, or {' or '.join(sorted(builtin_bundles))}.",
            )
        return cls(
            lambda name: (directory / name).read_bytes() if (directory / name).is_file() else None, directory
        )

    @classmethod
    def from_store(cls, store: Store, bundle_id: str) -> "BundleFiles":
        """Open the bundle `bundle_id` that `copy_to_store` wrote to `store`."""
        return cls(lambda name: store.get(f"bundles/{bundle_id}/{name}"))

    def copy_to_store(self, store: Store) -> None:
        """Copy the bundle to `store`, so that any machine can finish its jobs, even after an upgrade."""
        for name in (*self.manifest.sha256, MANIFEST_FILENAME):
            data = self.manifest_bytes if name == MANIFEST_FILENAME else self.read_file(name)
            if store.get(key := f"bundles/{self.id}/{name}") != data:  # The object is missing or corrupt.
                store.put(key, data)

    @property
    def paths(self) -> list[Path]:
        """The local paths of the bundle's files, or an empty list if it is read from the store."""
        names = (MANIFEST_FILENAME, PREDICTIONS_FILENAME, *self.manifest.sha256)
        return [self.directory / name for name in names] if self.directory else []

    @property
    def uses_frames(self) -> bool:
        return any(spec.modality == "video" for spec in self.manifest.features)

    def read_file(self, name: str) -> bytes:
        """Return the contents of the file `name`. Raise `invalid_bundle` if it is missing or altered."""
        data = self._read_bytes(name) if name in self.manifest.sha256 else None
        if data is None or hashlib.sha256(data).hexdigest() != self.manifest.sha256[name]:
            raise create_invalid_bundle_error(f"has a missing or altered {name}")
        return data

    def read_network_weights(self, spec: FeatureSpec) -> bytes:
        """Return the safetensors bytes of the fine-tuned network for `spec`."""
        return self.read_file(get_network_filename(spec))

    def validate_task(self, task: Task) -> None:
        """Raise `missing_input` if `task` has no modality that the model uses.

        Raise `invalid_request` if `task` requests a timeline or heat map and no video frames are used.
        """
        model_modalities = {spec.modality for spec in self.manifest.features} | (
            {"caption"} if self.manifest.reads_words else set()
        )
        used_modalities = {
            modality
            for modality, task_input in (("video", task.sha256), ("caption", task.caption))
            if task_input and modality in model_modalities
        }
        if not used_modalities:
            raise create_missing_input_error(
                " or ".join(f"a {modality}" for modality in sorted(model_modalities))
            )
        if (task.timeline or task.heatmap_seconds is not None) and "video" not in used_modalities:
            raise MemorabilityError(
                ErrorCode.INVALID_REQUEST,
                "A timeline or heat map needs a video, and a model that reads its frames.",
            )
