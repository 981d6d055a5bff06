"""The scores of the built-in tasks, and what a score of your own is made from."""

from fastnn_client.metrics.base import ClassScores, Metric, Score, SummedMetric
from fastnn_client.metrics.classification import ClassificationScores, MultiLabelScores
from fastnn_client.metrics.entities import EntityScores
from fastnn_client.metrics.error_rates import ErrorRates
from fastnn_client.metrics.generated_text import GeneratedTextScores
from fastnn_client.metrics.mean_average_precision import MeanAveragePrecision
from fastnn_client.metrics.perplexity import Perplexity
from fastnn_client.metrics.ranking import RankingScores
from fastnn_client.metrics.regression import NumberScores
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.metrics.squad import SquadScores
from fastnn_client.metrics.tensors import TensorScores

__all__ = [
    "ClassScores",
    "ClassificationScores",
    "EntityScores",
    "ErrorRates",
    "GeneratedTextScores",
    "MeanAveragePrecision",
    "Metric",
    "MultiLabelScores",
    "NumberScores",
    "Perplexity",
    "RankingScores",
    "Score",
    "Spearman",
    "SquadScores",
    "SummedMetric",
    "TensorScores",
]
