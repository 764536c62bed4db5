"""Lets masks and scores be copied and pickled, though they hold closures."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar


class Remade:
    """Copies and pickles as the call that made it. So a copied module's rule reads the copy's tensors."""

    recipe: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.recipe is None else (_remake, self.recipe)


def _remake(maker: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return maker(*args, **kwargs)


_Arguments = ParamSpec("_Arguments")
_Rule = TypeVar("_Rule", bound=Remade)


def recipe(maker: Callable[_Arguments, _Rule]) -> Callable[_Arguments, _Rule]:
    """Has the new rule that `maker` returns remember the call."""

    @functools.wraps(maker)
    def make(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Rule:
        rule = maker(*args, **kwargs)
        rule.recipe = (make, args, kwargs)
        return rule

    return make
