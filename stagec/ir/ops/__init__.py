"""Every op of the `stage` dialect, as a class.

The primitives are in `sources`, `elementwise`, `views`, `indexing`, `reductions`, `linalg`,
`buffers` and `control`. The composites, which `terms` defines in terms of those, have a file for
each family, such as `activations` or `convolution`. `extensions` has the ops from outside stagec.
An op that `is_internal` is added by stagec itself, and stands in `scheduled` or beside its family.

A class in any of these modules is an op as soon as it has a `mnemonic`.
"""

# ruff: noqa: F403
from stagec.ir.op import Op
from stagec.ir.op import Pointwise as Pointwise
from stagec.ir.ops.activations import *
from stagec.ir.ops.attention import *
from stagec.ir.ops.bits import *
from stagec.ir.ops.blocks import *
from stagec.ir.ops.buffers import *
from stagec.ir.ops.channel_norms import *
from stagec.ir.ops.coded import *
from stagec.ir.ops.compaction import *
from stagec.ir.ops.control import *
from stagec.ir.ops.convolution import *
from stagec.ir.ops.depthwise import *
from stagec.ir.ops.dots import *
from stagec.ir.ops.elementwise import *
from stagec.ir.ops.elementwise import FUNCTIONS as FUNCTIONS
from stagec.ir.ops.elementwise import Elementwise as Elementwise
from stagec.ir.ops.extensions import *
from stagec.ir.ops.fused_recurrence import *
from stagec.ir.ops.indexing import *
from stagec.ir.ops.int4 import *
from stagec.ir.ops.integer_convolution import *
from stagec.ir.ops.linalg import *
from stagec.ir.ops.phases import *
from stagec.ir.ops.random import *
from stagec.ir.ops.recurrent import *
from stagec.ir.ops.reductions import *
from stagec.ir.ops.resizing import *
from stagec.ir.ops.rounding import *
from stagec.ir.ops.sampling import *
from stagec.ir.ops.scheduled import *
from stagec.ir.ops.sorting import *
from stagec.ir.ops.sources import *
from stagec.ir.ops.statistics import *
from stagec.ir.ops.taps import Stored as Stored
from stagec.ir.ops.transposed_convolution import *
from stagec.ir.ops.views import *


def _find_classes() -> dict[str, type[Op]]:
    classes: dict[str, type[Op]] = dict.fromkeys(FUNCTIONS, Elementwise)
    for value in globals().values():
        is_op = isinstance(value, type) and issubclass(value, Op) and "mnemonic" in vars(value)
        if is_op and classes.setdefault(value.mnemonic, value) is not value:
            raise TypeError(f"two ops have the mnemonic {value.mnemonic!r}")
    return dict(sorted(classes.items()))


#: The class of each op, by the op's name. All the elementwise functions share one class.
CLASSES = _find_classes()
