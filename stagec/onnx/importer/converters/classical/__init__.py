"""Converters of the domain `ai.onnx.ml`, as far as its ops take and give tensors of numbers."""

from stagec.onnx.importer.converters.classical import features, linear, trees
from stagec.onnx.importer.converters.common import converters_in

CONVERTERS = converters_in(features, linear, trees)
