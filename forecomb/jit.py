"""Decorators for Numba kernels, which are serial, release the GIL and are cached on disk.

Numba's own cache tracks only the kernel's file, fails on a corrupt entry, and imports SciPy before loading.
The cache here is keyed by a digest of all that the kernel depends on. It uses `Dispatcher._cache` and
`numba.core`, so pyproject.toml has an upper bound on Numba's version.

With NUMBA_DISABLE_JIT=1, kernels run as plain Python.
"""

import gc
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import register_jitable

from forecomb.atomic import replace_atomically
from forecomb.errors import InputError

FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
"""The `fastmath` flags that allow reductions to be vectorized but preserve NaN and infinity."""

_DEFAULT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a kernel, as `@kernel` or `@kernel(fastmath=FASTMATH_FLAGS)`. `options` go to `numba.njit`."""
    if function is None:
        return partial(kernel, **options)
    if vars(numba.config)["DISABLE_JIT"]:
        return _wrap_python_kernel(function)
    dispatcher = numba.njit(**(_DEFAULT_OPTIONS | options))(function)
    dispatcher._cache = _KernelCache(dispatcher)
    dispatcher.compile = partial(_compile_signature, dispatcher.compile)
    return dispatcher


def inner_kernel(function: Any = None, /, **options: Any) -> Any:
    """Decorate a kernel that only other kernels call. It compiles faster, as it has no Python wrapper."""
    if function is None:
        return partial(inner_kernel, **options)
    function.py_func = function
    function.targetoptions = _DEFAULT_OPTIONS | options
    return register_jitable(**function.targetoptions)(function)


def _wrap_python_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Emulate compiled code, which accesses record fields as attributes and emits no arithmetic warnings."""

    @wraps(function)
    def call_kernel(*args: Any, **kwargs: Any) -> Any:
        keyword_views = {name: _view_as_records(value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            return function(*map(_view_as_records, args), **keyword_views)

    return call_kernel


def _view_as_records(value: Any) -> Any:
    """Return `value` with each structured array, also inside a NamedTuple, viewed as a `numpy.recarray`."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return value.view(np.recarray)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_view_as_records, value))
    return value


def _compile_signature(compile_function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Compile with garbage collection disabled, and once per argument type instead of per literal value."""
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        return compile_function(tuple(map(numba.types.unliteral, argument_types)))
    finally:
        if was_gc_enabled:
            gc.enable()


class _KernelCache(NullCache):
    """Stores one file per compiled signature: a SHA-256 checksum followed by the pickled code."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba raises RuntimeError if it finds no writable cache directory.
        with suppress(OSError, RuntimeError):
            serializer = CompileResultCacheImpl(self.dispatcher.py_func)
            content = self._compute_path(serializer, signature, context.codegen()).read_bytes()
            checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
            if hashlib.sha256(payload).digest() == checksum:
                # Cached code requires only Numba's memory allocator to be initialized.
                rtsys.initialize(context)
                return serializer.rebuild(context, pickle.loads(payload))
        _print_compilation_notice()
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(InputError, RuntimeError):
            serializer = CompileResultCacheImpl(self.dispatcher.py_func)
            if serializer.check_cachable(compile_result):
                payload = dumps(serializer.reduce(compile_result))
                path = self._compute_path(serializer, signature, compile_result.codegen)
                with replace_atomically(path) as temporary_path:
                    temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)

    def _compute_path(self, serializer: Any, signature: Any, codegen: Any) -> Path:
        config = vars(numba.config)
        environment = numba.__version__, sys.hexversion, codegen.magic_tuple(), config["BOUNDSCHECK"]
        source_key = _compute_source_key((self.dispatcher, signature))
        digest = hashlib.sha256(repr([environment, *source_key]).encode()).hexdigest()
        # The key contains no source path, so several installations can share NUMBA_CACHE_DIR.
        directory = config["CACHE_DIR"] or serializer.locator.get_cache_path()
        return Path(directory, f"{self.dispatcher.__name__}-{digest[:32]}.nbc")


def _compute_source_key(root: Any) -> list[Any]:
    """Return a list whose `repr` changes whenever `root` or one of its dependencies changes."""
    return list(map(_describe_dependency, _walk_dependencies(root, set())))


def _walk_dependencies(value: Any, visited_kernels: set[Any]) -> Iterator[Any]:
    """Yield `value` and, depth first, each kernel, code object, global and constant that it refers to."""
    yield value
    children: Iterable[Any] = ()
    if _is_kernel(value):
        if value not in visited_kernels:
            visited_kernels.add(value)
            function = value.py_func
            children = (
                function.__code__,
                function.__defaults__,
                *value.targetoptions.items(),
                *(cell.cell_contents for cell in function.__closure__ or ()),
                *_find_referenced_globals(function.__code__, function.__globals__),
            )
    elif isinstance(value, CodeType):
        children = value.co_consts
    elif isinstance(value, tuple | list):
        children = value
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif isinstance(value, numba.types.Type):
        children = type(value), getattr(value, "types", None)
    for child in children:
        yield from _walk_dependencies(child, visited_kernels)


def _describe_dependency(value: Any) -> Any:
    """Return the properties of `value`, excluding its children, that affect the compiled code."""
    if _is_kernel(value):
        return value.py_func.__module__, value.py_func.__qualname__
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames
    if isinstance(value, tuple | list | set | frozenset):
        return len(value), getattr(value, "_fields", None)
    if isinstance(value, numba.types.Type):
        return str(value), getattr(value, "fields", None)
    if callable(value) and _is_package_module(module := inspect.getmodule(value)):
        # A SIMD operation or a class may depend on anything in its file.
        return getattr(value, "__name__", None), _hash_module_file(module)
    if callable(value) or inspect.ismodule(value):
        return getattr(value, "__name__", None)
    if hasattr(value, "tobytes"):
        return value.dtype, value.shape, value.tobytes()
    return value


def _find_referenced_globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that `code` may read, including attributes of this package's modules."""
    for value in (namespace[name] for name in code.co_names if name in namespace):
        if inspect.ismodule(value) and _is_package_module(value) and vars(value) is not namespace:
            yield from _find_referenced_globals(code, vars(value))
        else:
            yield value
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _find_referenced_globals(nested_code, namespace)


def _is_kernel(value: Any) -> bool:
    return hasattr(value, "py_func")


def _is_package_module(module: ModuleType | None) -> bool:
    return module is not None and module.__name__.partition(".")[0] == __package__


@cache
def _hash_module_file(module: Any) -> bytes:
    return hashlib.sha256(Path(module.__file__).read_bytes()).digest()


@cache
def _print_compilation_notice() -> None:
    print("forecomb: compiling kernels on first use; later runs reuse them.", file=sys.stderr)
