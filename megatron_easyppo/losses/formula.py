"""A loss or an estimator, ours or a user's: a plain function, called with whatever its parameters name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from megatron_easyppo.errors import UserError
from megatron_easyppo.user_code import load_function


class Formula:
    def __init__(
        self,
        key: str,
        name: str,
        built_in: Mapping[str, Callable[..., Tensor]],
        inputs: Collection[str],
        settings: Mapping[str, Any],
    ) -> None:
        """`key` is the config key, and `name` is its value: a built-in name or an import path.

        Each of the function's parameters names one of `inputs` or, if it has no default, one of `settings`.
        """
        self.label = f"{key} ({name})"
        try:
            self._function = built_in.get(name) or load_function(name)
            parameters = inspect.signature(self._function).parameters.values()
        except (UserError, ValueError) as error:
            raise UserError(f"{self.label}: {error}") from None
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._inputs = list(inputs) if takes_all else [p.name for p in parameters if p.name in inputs]
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        required = [p.name for p in named if p.default is p.empty and p.name not in inputs]
        if unknown := [name for name in required if name not in settings]:
            raise UserError(
                f"{self.label} takes {', '.join(unknown)}, but is offered only {', '.join(inputs)} "
                f"and the keys of the {key.partition('.')[0]} section"
            )
        self._settings = {name: settings[name] for name in required}

    def takes(self, name: str) -> bool:
        return name in self._inputs

    def __call__(self, sizes: Mapping[str, int], **inputs: Tensor) -> Tensor:
        """Call the function. Its result must be a vector whose length is one of `sizes`, such as {"actions": 5}."""
        try:
            # Copies, so that a function that works in place changes nothing for the rest of the step.
            result = self._function(**self._settings, **{name: inputs[name].clone() for name in self._inputs})
        except Exception as error:
            raise UserError(f"{self.label} raised {type(error).__name__}: {error}") from error
        if not (isinstance(result, Tensor) and result.ndim == 1 and len(result) in sizes.values()):
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            expected = " or ".join(f"the {size} {things}" for things, size in sizes.items())
            raise UserError(f"{self.label} must return a tensor with a number for each of {expected}, not {found}")
        return result

    def require_gradient(self, losses: Tensor, argument: str) -> None:
        if not losses.requires_grad:
            raise UserError(f"{self.label} must return a tensor that is differentiable in {argument}")
