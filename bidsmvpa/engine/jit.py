"""Compile kernels: serial, without the GIL, and cached under a checksum of the whole engine."""

import hashlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.extending import lower_builtin, type_callable

from bidsmvpa.records import TEST, TRAIN

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
# A compiled kernel embeds its callees and constants, but numba by default checks only the file that defines it.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("[!.]*.py"))]
_CHECKSUM = hashlib.sha256(b"\0".join([*_SOURCES, bytes([TRAIN, TEST])])).hexdigest()


class _ChecksumMixin:
    """Keys a numba cache locator on the engine's source, independently of its path and modification times."""

    def get_source_stamp(self) -> str:
        return _CHECKSUM

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return f"bidsmvpa_{_CHECKSUM[:16]}/{Path(py_file).parent.name}"


_Configured = type("_Configured", (_ChecksumMixin, caching.UserProvidedCacheLocator), {})
_InTree = type("_InTree", (_ChecksumMixin, caching.InTreeCacheLocator), {})
_UserWide = type("_UserWide", (_ChecksumMixin, caching.UserWideCacheLocator), {})
_LOCATORS = f"{__name__}._Configured,{__name__}._InTree,{__name__}._UserWide"


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile ``function`` at its first call, with a disk cache if any cache directory is writable."""
    config: Any = numba.config
    previous_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = _LOCATORS
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No locator found a writable directory.
        return numba.njit(**_OPTIONS)(function)
    finally:
        config.CACHE_LOCATOR_CLASSES = previous_locators


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inline ``function`` into the kernels that call it. A call from Python runs it uncompiled.

    It borrows its array arguments, which avoids atomic reference counts in inner loops, so it must not return an array.
    """
    dispatcher = numba.njit(forceinline=True, **_OPTIONS)(function)

    @type_callable(function)
    def make_typer(context: Any) -> Any:
        return wraps(function)(lambda *types: numba.typeof(dispatcher).get_call_type(context, types, {}))

    @lower_builtin(function, numba.types.VarArg(numba.types.Any))
    def emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = list(values)
        for index, argument_type in enumerate(signature.args):
            if isinstance(argument_type, numba.types.Array):
                field = context.data_model_manager[argument_type].get_field_position("meminfo")
                arguments[index] = builder.insert_value(values[index], values[index].type.elements[field](None), field)
        return context.get_function(numba.typeof(dispatcher), signature)(builder, arguments)

    return function
