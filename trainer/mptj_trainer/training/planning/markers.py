"""Finding, at a LoRA run's first start, the markers whose rows must train beside the pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_api.spec import ModelSpec
from mptj_trainer.data import Corpus
from mptj_trainer.data.findings import first_few
from mptj_trainer.model.lora.markers import TokenTable
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.parallel.weights import Pretrained
from mptj_trainer.ranks.world import World

_OpenBase = Callable[[], Pretrained | None]


@dataclass(frozen=True)
class Markers:
    spec: ModelSpec
    world: World
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus

    def for_new_run(
        self, build: ModelBuild, model: PreTrainedModel, pretrained: Pretrained
    ) -> ModelBuild:
        """Return a new run's build with the tokens whose rows LoRA trains, and say what trains."""
        if frozen := build.frozen_layers:
            self.world.note(f"LoRA leaves {len(frozen)} linear layers frozen, such as {frozen[0]}.")
        if markers := self._untrained(model, lambda: pretrained):
            named = first_few(self._texts(markers), most=8)
            self.world.note(f"The base never trained {named}: those rows train too.")
        return build.but(markers=markers or None)

    def check_branch(self, build: ModelBuild, model: PreTrainedModel, open_base: _OpenBase) -> None:
        """Refuse a branch whose data has untrained markers that its source's parameters lack."""
        markers = self._untrained(model, open_base)
        if missing := [each for each in markers if each not in (build.markers or ())]:
            raise BadInputError(
                f"The data has {first_few(self._texts(missing), most=8)}, which neither the base "
                "nor the source run trained, and a branch trains only what its source did. Make a "
                "model with `mptj export`, and name that as model.uri."
            )

    def _untrained(self, model: PreTrainedModel, open_base: _OpenBase) -> list[int]:
        if not self.spec.lora or self.spec.add_tokens or not (base := open_base()):
            return []  # All rows train.
        return self.world.from_lead(list[int], partial(untrained_markers, model, base, self.corpus))

    def _texts(self, tokens: list[int]) -> list[str]:
        texts = {token: text for text, token in self.tokenizer.get_vocab().items()}
        return [texts.get(each, f"token {each}") for each in tokens]


def untrained_markers(model: PreTrainedModel, pretrained: Pretrained, corpus: Corpus) -> list[int]:
    """Return the tokens that the base has no row for, and the data's markers with untrained rows.

    The head's row matters only for a token that is predicted, and the embedding's for one that is
    read.
    """
    names = {parameter: name for name, parameter in model.named_parameters()}
    stored, found = pretrained.layout(model).direct, set[int]()
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    for layer, ids, is_head in (
        (model.get_input_embeddings(), corpus.read_markers, False),
        (model.get_output_embeddings(), corpus.predicted_markers, True),
    ):
        if layer is not None and (
            keys := stored.get(names[weight := layer.get_parameter("weight")])
        ):
            count = pretrained.row_count(keys[0])
            table = TokenTable(count, partial(pretrained.tensor, keys[0]), deviation)
            found |= table.untrained(ids, is_head=is_head)
            found |= {*range(count, len(weight))}
    return sorted(found)
