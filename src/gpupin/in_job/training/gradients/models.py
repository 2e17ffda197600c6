"""The models that `parallel()` was given."""

import weakref
from collections.abc import Iterator
from itertools import chain, count

from torch import nn


class Models:
    """It holds them weakly, so that a model which the script drops is freed."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        self._numbers = count()

    def add(self, model: nn.Module) -> None:
        if not any(model is known for known in self.all()):
            alive = {number: weakref.ref(known) for number, known in self.by_number().items()}
            self._references = {**alive, next(self._numbers): weakref.ref(model)}

    def by_number(self) -> dict[int, nn.Module]:
        """A number is never used again, as an id may be."""
        return {number: model for number, ref in self._references.items() if (model := ref()) is not None}

    def all(self) -> list[nn.Module]:
        return list(self.by_number().values())

    def modules(self) -> Iterator[nn.Module]:
        return chain.from_iterable(model.modules() for model in self.all())

    def buffer_ids(self) -> set[int]:
        return {id(buffer) for model in self.all() for buffer in model.buffers()}
