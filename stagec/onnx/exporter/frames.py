"""Where the main graph and each function get their weights and their symbolic sizes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stagec.ir.graph import Value
from stagec.ir.op import Op
from stagec.ir.ops import Constant
from stagec.ir.types import ShapedType, TensorType
from stagec.ir.weights import WeightName
from stagec.onnx.exporter.names import Names
from stagec.runtime.calling.parameters import Parameters


class Frame:
    """What a graph or a function shares with its branches and loop bodies."""

    def __init__(self, inputs: Sequence[str], types: Sequence[ShapedType], model: Parameters):
        self.inputs, self.types = inputs, types
        #: The inputs of the whole model, whose shapes give every dim its value.
        self.model = model
        #: The ops whose graphs are being added to this frame, innermost first.
        self.sites: tuple[Op, ...] = ()

    def weight(self, name: WeightName, type: TensorType) -> str:
        """The ONNX name of a weight, as the graph that is being added sees it."""
        for site in self.sites:
            name = name.seen_from(site)
        return self._own_weight(name, type)

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        raise NotImplementedError

    def model_input(self, position: int) -> str:
        """The ONNX name of an input of the model."""
        raise NotImplementedError

    def initializer(self, constant: Constant, hint: str) -> str | None:
        """The ONNX name of a constant, if it is to be stored like a weight."""
        return None


class MainFrame(Frame):
    """Weights and constants of several elements are initializers."""

    def __init__(self, model: Parameters, names: Names, weight_names: Mapping[str, str]) -> None:
        super().__init__(model.paths, model.types, model)
        self._names, self._weight_names = names, weight_names
        self.constants: dict[Constant, str] = {}

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        return self._weight_names[name.text]

    def model_input(self, position: int) -> str:
        return self.inputs[position]

    def initializer(self, constant: Constant, hint: str) -> str | None:
        if int(constant.type.size) > 1 and constant not in self.constants:
            self.constants[constant] = self._names.fresh(hint)
        return self.constants.get(constant)


class FunctionFrame(Frame):
    """A function sees nothing outside itself, so each site passes it what it turns out to need."""

    def __init__(self, parameters: Sequence[Value], model: Parameters, names: Names) -> None:
        inputs = [names.fresh("input") for _ in parameters]
        super().__init__(inputs, [value.type for value in parameters], model)
        self._names = names
        self.weights: dict[tuple[WeightName, TensorType], str] = {}
        self.model_inputs: dict[int, str] = {}

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        if (name, type) not in self.weights:
            self.weights[name, type] = self._names.fresh(name.text)
        return self.weights[name, type]

    def model_input(self, position: int) -> str:
        if position not in self.model_inputs:
            self.model_inputs[position] = self._names.fresh(self.model.paths[position])
        return self.model_inputs[position]
