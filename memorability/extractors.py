"""Public interface for feature extractor plugins. See docs/workbench.md."""

from memorability_worker.extractors.base import Extractor
from memorability_worker.media.sampling import At, Every, Sampling, Spread, Stacks, View

__all__ = ["At", "Every", "Extractor", "Sampling", "Spread", "Stacks", "View"]
