"""Errors that say what to write in place of a name or a keyword of NumPy, PyTorch or JAX."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

from stagec.errors import InvalidTypeError, StagecError, UnknownNameError
from stagec.ir import dims
from stagec.ir.dims.comparing import compares_values

P = ParamSpec("P")
R = TypeVar("R")


def _by_name(table: Mapping[str, str]) -> dict[str, str]:
    """Spreads a table whose keys may hold several names, with spaces between them."""
    return {name: entry for names, entry in table.items() for name in names.split()}


#: Other libraries' keywords, and those of ours that may stand for each.
_KEYWORDS = _by_name(
    {
        "dim dims axis axes": "axis axes",
        "keepdim": "keepdims",
        "start_dim": "start_axis",
        "end_dim": "end_axis",
        "dim0": "axis1",
        "dim1": "axis2",
        "in_dims": "in_axes",
        "out_dims": "out_axes",
        "a_min": "min",
        "a_max": "max",
        "ddof": "correction",
        "diagonal": "k",
        "size newshape": "shape",
        "attn_mask": "mask",
        "is_causal": "causal",
        "epsilon": "eps",
    }
)

FUNCTION_HINTS = _by_name(
    {
        "array tensor as_tensor": "use F.asarray",
        "cat concatenate": "use F.concat",
        "chunk": "use F.split",
        "clamp": "use F.clip",
        "cumprod": "use F.cumulative_prod",
        "cumsum": "use F.cumulative_sum",
        "bmm dot mm": "use F.matmul, or the operator @",
        "embedding index_select": "use F.take",
        "expand": "use F.broadcast_to",
        "gather": "use F.take_along_axis",
        "linear": "write x @ weight.T + bias, or use nn.Linear",
        "masked_fill": "write F.where(mask, value, x)",
        "one_hot": "write x[..., None] == F.arange(classes)",
        "outer": "write a[:, None] * b",
        "permute": "use F.permute_dims",
        "power": "use F.pow",
        "repeat_interleave": "use F.repeat",
        "scaled_dot_product_attention dot_product_attention": "use F.attention",
        "topk": "use F.top_k",
        "unbind": "use F.unstack",
        "unsqueeze": "use F.expand_dims",
        "unique": "use F.unique_values, F.unique_counts, F.unique_inverse or F.unique_all",
        "rand randn random": "use stagec.random",
        "backward grad no_grad requires_grad": "stagec only runs models, and has no gradients",
    }
)

_TENSOR_HINTS = _by_name(
    {
        "block_until_ready": "use stagec.realize(x)",
        "bool double float half int long type_as": "use x.astype(dtype)",
        "clone copy": "use Tensor(x)",
        "contiguous detach": "leave it out, or use Tensor(x) for a copy",
        "cpu cuda": "use x.to(CPU()) or x.to(Accelerator())",
        "dim": "use x.ndim",
        "numel": "use x.size",
        "numpy": "use x.to_numpy()",
        "repeat": "use F.tile for PyTorch's meaning, or F.repeat for NumPy's",
        "t": "use x.T",
        "view ravel": "use x.reshape",
    }
)

MODULE_HINTS = _by_name(
    {
        "load_state_dict": "a module holds no data; use compilation.compile(model, weights=...)",
        "parameters state_dict": "a module holds no data; named_parameters() lists its weights",
        "register_buffer": "assign a Parameter for a weight, or an array for a constant",
        "to cpu cuda": "a module holds no data; the device is that of the specs it is compiled for",
        "half bfloat16": "give each layer a dtype, or compile with quantize=",
        "train": FUNCTION_HINTS["grad"],
    }
)


def unknown_name(owner: str, name: str, hint: str | None) -> UnknownNameError:
    """The error for an attribute that `owner` lacks."""
    message = f"{owner} has no attribute {name!r}"
    return UnknownNameError(f"{message}; {hint}" if hint else message)


def tensor_member_hint(name: str, functions: Collection[str]) -> str | None:
    """What to write for a method that tensors lack."""
    if name.endswith("_") and not name.startswith("_"):
        return "write x[key] = value or x += y, or use a function of F and keep its result"
    in_functions = f"use F.{name}" if name in functions else FUNCTION_HINTS.get(name)
    return _TENSOR_HINTS.get(name) or in_functions


def package_member_hint(name: str) -> str:
    """What to write for a name that `stagec` lacks."""
    if name in ("as_subgraph", "compile", "parse", "stage"):
        return "it is in stagec.compilation"
    where = "functions and dtypes are in F: `from stagec import functional as F`"
    return f"{FUNCTION_HINTS[name]}; {where}" if name in FUNCTION_HINTS else where


def explaining_calls(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, such that arguments which do not fit its signature raise one of our errors.

    Inside it, `==` on dims compares their forms, even if a user's traced function is the caller.
    """
    by_form = dims.by_form(fn)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return (by_form if compares_values() else fn)(*args, **kwargs)
        except TypeError as error:
            explain_misfit(error, fn, args, kwargs)
            raise

    return call


def publish_functions(variables: dict[str, Any], module: str) -> list[str]:
    """Shows the functions among `variables` as members of a public `module`. Gives their names.

    Each is wrapped by `explaining_calls`, unless it has the wrapper of `replayed`, which does that.
    """
    names = [name for name, value in variables.items() if inspect.isfunction(value)]
    for name in names:
        if not hasattr(variables[name], "__wrapped__"):
            variables[name] = explaining_calls(variables[name])
        variables[name].__module__ = module  # Pickle looks for this very function there.
    return names


def explain_misfit(
    error: TypeError, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Raises one of our errors in place of `error`, if the arguments do not fit `fn`."""
    if isinstance(error, StagecError):
        return
    signature = inspect.signature(fn)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as misfit:
        parameters = {n: p for n, p in signature.parameters.items() if n != "self"}
        unknown = [_unknown_keyword(each, parameters) for each in kwargs if each not in parameters]
        plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])
        name = fn.__qualname__.removesuffix(".__init__")
        raise InvalidTypeError(f"{name}{plain}: {'; '.join(unknown) or misfit}") from None


def _unknown_keyword(keyword: str, known: Collection[str]) -> str:
    ours = [name for name in _KEYWORDS.get(keyword, "").split() if name in known]
    return f"write {ours[0]}= for {keyword}=" if ours else f"there is no argument {keyword!r}"
