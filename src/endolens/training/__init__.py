"""Training: recipes, the data pipeline, losses and the `Trainer`. All but `config` need torch."""

from typing import TYPE_CHECKING

from endolens.core.exports import create_lazy_getattr

if TYPE_CHECKING:
    from endolens.training.config.job import TrainingJob
    from endolens.training.trainer import Trainer

__all__ = ["Trainer", "TrainingJob"]
__getattr__ = create_lazy_getattr(__name__, {"Trainer": "trainer", "TrainingJob": "config.job"})
