"""The cross-validation schemes: a module for each name in ``options.catalogue.SCHEMES``."""

import re
from importlib import import_module
from typing import Any

from bidsmvpa.errors import UsageError, format_hint, format_list
from bidsmvpa.model_selection.schemes.scheme import Scheme, SklearnSplitterAdapter
from bidsmvpa.options.catalogue import SCHEMES, list_scheme_usages


def resolve_scheme(cv: Any, seed: int = 0) -> Scheme:
    """Return the scheme for a name such as ``"run:2"``, a splitter, or a list of (train, test) pairs."""
    if isinstance(getattr(cv, "scheme", None), Scheme):
        return cv.scheme
    if not isinstance(cv, str | int):
        return SklearnSplitterAdapter(cv if hasattr(cv, "split") else list(cv))
    name = str(cv).partition(":")[0]
    if name in SCHEMES:
        scheme = import_module(f"{__name__}.{name.replace('-', '_')}").SCHEME
        if match := re.fullmatch(name + scheme.arguments, str(cv)):
            numbers = [float(part) if "." in part else int(part) for part in match.groups() if part]
            return scheme(*numbers, seed=seed)
    usages = list_scheme_usages()
    raise UsageError(f"There is no scheme {cv!r}. Choose from {format_list(usages)}.{format_hint(str(cv), usages)}")
