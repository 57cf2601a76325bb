"""The models, batched over feature sets, targets and folds."""

import math
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from numbers import Real
from typing import Any

from bidsmvpa.engine.model import Model
from bidsmvpa.errors import UsageError, format_hint, format_list
from bidsmvpa.options.catalogue import MODELS


def build_model(model: Any, params: Mapping[str, Any], regress: bool) -> Model:
    """Build a model from its name, from ``module:Class``, or from a scikit-learn estimator."""
    if not isinstance(model, str) or ":" in model:
        from bidsmvpa.engine.estimator import build_estimator  # Importing scikit-learn is slow.

        return build_estimator(model, params, regress)
    if model not in MODELS:
        choices = f"Choose from {format_list(MODELS)}, or module:Class."
        hint = " boosting needs --encode." if model == "boosting" else format_hint(model, MODELS)
        raise UsageError(f"There is no model {model!r} for decoding. {choices}{hint}")
    model_class = import_module(f"{__name__}.models.{model}").MODEL
    if regress and not model_class.supports_regression:
        raise UsageError(f"--model {model} cannot go with --regress or --circular. Use ridge or module:Class.")
    validate_parameters(model, params, [field.name for field in fields(model_class)])
    return model_class(**params)


def validate_parameters(model: str, params: Mapping[str, Any], valid_names: list[str]) -> None:
    """Raise ``UsageError`` unless each parameter is in ``valid_names`` and has a finite, positive value."""
    for name, value in params.items():
        if name not in valid_names:
            hint = f"{format_hint(name, valid_names)} For others, give --model module:Class."
            raise UsageError(f"The model {model} has no parameter {name!r}; it has {format_list(valid_names)}.{hint}")
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            hint = "Tune with a list."
            raise UsageError(f"The parameter {name} of {model} must be a positive number, not {value!r}. {hint}")
