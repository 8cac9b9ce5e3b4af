"""The converter of `If`.

Both branches are compiled, and the run chooses, if their results differ only in sizes. Otherwise
the condition becomes part of the case that the model is compiled for.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stagec import functional as F
from stagec.errors import StagecError
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.onnx.importer.cases import MISFITS, Undecided, current_case
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.forms import (
    Form,
    NoCommonForm,
    carried,
    common_forms,
    forms_of,
    restored,
)
from stagec.onnx.importer.node import OnnxNode, truth_of

_ROLE = "condition"


@converts("If")
def if_(node: OnnxNode, condition: Tensor) -> Any:
    first, second = node["then_branch"], node["else_branch"]
    condition = F.reshape(condition, ())
    if (known := node.known(condition)) is not None:
        return first() if known.item() else second()
    guesses, branches = len(current_case().guesses), _Branches(first, second)
    try:
        return branches.chosen_by(condition)
    except NoCommonForm:
        holds = truth_of(node, condition, _ROLE)
    except Undecided as error:
        if error.question is None:
            raise
        holds = truth_of(node, condition, _ROLE, may_guess=False)
    except StagecError as error:
        # A branch may be valid only for the runs that take it. Then only those runs fail.
        may_be_guess = isinstance(error, MISFITS) and current_case().reversible_guesses(guesses)
        if branches.open is None or may_be_guess:
            raise
        holds = truth_of(node, condition, _ROLE, not branches.open, why=error.message)
    return first() if holds else second()


class _NeedsPacking(Exception):
    """A branch gives a list where the other gives a sequence of another length."""


class _Branches:
    """Traces both branches of an `If`."""

    def __init__(self, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> None:
        self._graphs = {True: if_true, False: if_false}
        self._forms: list[Form] | None = None
        #: The branch that is being traced.
        self.open: bool | None = None

    def chosen_by(self, condition: Tensor) -> list[Any]:
        try:
            results = F.cond(condition, partial(self._trace, True), partial(self._trace, False))
        except _NeedsPacking:
            return self.chosen_by(condition)
        assert self._forms is not None
        return restored(self._forms, results)

    @dims.by_form
    def _trace(self, branch: bool) -> list[list[Tensor]]:
        self.open = branch
        outputs = self._graphs[branch]()
        self.open = None
        before = self._forms or forms_of(outputs)
        self._forms = common_forms(before, forms_of(outputs))
        if [form.kind for form in before] != [form.kind for form in self._forms]:
            raise _NeedsPacking
        return carried(self._forms, outputs)
