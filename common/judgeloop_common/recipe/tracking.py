"""The recipe's `tracking` section."""

from judgeloop_common.recipe.base import Section


class TrackingConfig(Section):
    tensorboard: bool = False
    """Write TensorBoard events to tensorboard/ in the run folder."""
