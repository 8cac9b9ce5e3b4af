"""The functions of `F`, one module for each subject. `stagec.functional` shows them to users.

To add a function, write it in the module of its subject and name it in that module's `__all__`.
A plain elementwise one is a line in the table of `elementwise` or `predicates`.

The modules that are not imported below hold what the functions share. `arguments` checks axes,
sizes and options, `casts` converts operands, and `views` rearranges tensors. `subscripts` parses
`x[key]` into the `windows` that it reads, and `regions` carries a write back to its base.
`updates` is `x.at[key]`, and `images` reads the batches and settings of convolutions and pools.
"""

from typing import TYPE_CHECKING

from stagec.frontend import hints
from stagec.frontend.functions import updates as updates
from stagec.frontend.functions.buffers import *
from stagec.frontend.functions.channel_norms import *
from stagec.frontend.functions.convolution import *
from stagec.frontend.functions.creation import *
from stagec.frontend.functions.data_types import *
from stagec.frontend.functions.elementwise import *
from stagec.frontend.functions.indexing import *
from stagec.frontend.functions.linalg import *
from stagec.frontend.functions.manipulation import *
from stagec.frontend.functions.neural import *
from stagec.frontend.functions.padding import *
from stagec.frontend.functions.pooling import *
from stagec.frontend.functions.predicates import *
from stagec.frontend.functions.ranges import *
from stagec.frontend.functions.repeating import *
from stagec.frontend.functions.resampling import *
from stagec.frontend.functions.scanning import *
from stagec.frontend.functions.searching import *
from stagec.frontend.functions.sets import *
from stagec.frontend.functions.statistics import *
from stagec.frontend.tracing.control import cond as cond
from stagec.frontend.tracing.control import while_loop as while_loop
from stagec.frontend.tracing.emit import constant_external as constant_external

if not TYPE_CHECKING:  # A type checker cannot follow this, and takes the imported names.
    __all__ = hints.publish_functions(globals(), "stagec.functional")
