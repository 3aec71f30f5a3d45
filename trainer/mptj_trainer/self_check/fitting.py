"""Fitting a decoder to its model: the rotary factors, the head, and the routers' loss."""

from transformers import PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_api.spec import DataSpec
from mptj_trainer.model import balance
from mptj_trainer.model.attention import prefer_cudnn
from mptj_trainer.model.rotary import longrope_modules
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.model.source.rope import rescales_with_length
from mptj_trainer.parallel.sharding import ShardedModel


def check_rotary(model: PreTrainedModel, data: DataSpec, *, packs_chats: bool) -> None:
    """Refuse a model in which a sample can't get the rotary factors of its own length."""
    has_short_samples = packs_chats or not data.packing
    rescales = rescales_with_length(model.config, data.sequence_length)
    if has_short_samples and rescales and not longrope_modules(model):
        raise BadInputError(
            f"The code of {type(model).__name__} chooses its rotary factors for a whole pass, so "
            "short samples would get those of long ones. Lower data.sequenceLength to the config's "
            "original_max_position_embeddings or, if transformers has this model, leave out "
            "model.trustRemoteCode."
        )


def fit_head_and_routers(sharded: ShardedModel, build: ModelBuild) -> None:
    """Find in one small pass how the model makes its logits, and which modules route tokens."""
    world, decoder = sharded.mesh.world, sharded.decoder
    prefer_cudnn(world.device, allowed=False)  # cuDNN would plan for this one tiny shape.
    with sharded.evaluating(), balance.finding_routers(sharded.blocks) as routers:
        decoder.find_head(world.device)
    decoder.routers = routers
    if decoder.head is None:
        world.note("This model makes its logits its own way, so all are held at once.")
    config = sharded.model.config.get_text_config()
    if not (balance.mixtures(sharded.blocks) and balance.coefficient(config)):
        return
    if build.rules == 1:
        world.warn("This run began without a load-balancing loss, and goes on without one.")
    elif routers:
        decoder.balancer = balance.Balancer(config, routers, decoder.split)
    else:
        world.warn(
            f"The routers of {type(sharded.model).__name__} don't give their scores, so its "
            "experts get no load-balancing loss but what its own code applies."
        )
