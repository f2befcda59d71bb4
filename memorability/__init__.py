"""Predict the short-term (minutes) and long-term (days) memorability of videos, images and captions."""

# Every CLI command imports this package, but uses only a subset of these modules.
__lazy_modules__ = [
    "memorability.client.jobs",
    "memorability.local.editing",
    "memorability.local.extraction",
    "memorability.local.session",
    "memorability.local.training",
    "memorability_core.comparison",
    "memorability_core.errors",
    "memorability_core.files.feature_file",
    "memorability_core.results",
]

from memorability.client.jobs import Client
from memorability.local.editing import compare, highlight
from memorability.local.extraction import extract
from memorability.local.session import score
from memorability.local.training import Evaluation, PairedEvaluation, Training, evaluate, train
from memorability_core.comparison import Comparison
from memorability_core.errors import MemorabilityError
from memorability_core.files.feature_file import FeatureTable
from memorability_core.results import Failure, Highlight, Result

__all__ = [
    "Client",
    "Comparison",
    "Evaluation",
    "Failure",
    "FeatureTable",
    "Highlight",
    "MemorabilityError",
    "PairedEvaluation",
    "Result",
    "Training",
    "compare",
    "evaluate",
    "extract",
    "highlight",
    "score",
    "train",
]
