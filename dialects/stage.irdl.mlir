// The `stage` dialect: the tensor programs that stagec captures and optimizes.
//
//   mlir-opt --irdl-file=dialects/stage.irdl.mlir program.mlir
//
// Calls, branches and loops are func.call, scf.if and scf.while. docs/dialect.md has the format.
//
// Each use of one constraint must match the same type, so operands that may differ have one each.
// For the same reason a variadic has one type: operands of several travel in a bundle, a tuple
// made by builtin.unrealized_conversion_cast. A size is an integer, or a string such as "2*n + 1".
//
// `irdl.any` stands where there are two possible kinds, because MLIR 22 cannot load an
// `irdl.any_of` of `irdl.base`. Those kinds, element types and shapes are checked on import.

irdl.dialect @stage {
  //===-- Sources -----------------------------------------------------------------------------===//

  // A tensor given by its elements.
  irdl.operation @constant {
    %data = irdl.base "#builtin.dense_int_or_fp_elements"
    %result = irdl.base "!builtin.tensor"
    irdl.attributes {"data" = %data}
    irdl.results(result: %result)
  }

  // A tensor that is bound by name. A placeholder's name follows its call sites' prefixes.
  irdl.operation @weight {
    %weight_name = irdl.base "#builtin.string"
    %true = irdl.is true
    %false = irdl.is false
    %is_placeholder = irdl.any_of(%true, %false)
    %result = irdl.base "!builtin.tensor"
    irdl.attributes {"weight_name" = %weight_name, "is_placeholder" = %is_placeholder}
    irdl.results(result: %result)
  }

  // A size as a scalar.
  irdl.operation @dim {
    %size = irdl.any  // A size.
    %result = irdl.is tensor<i64>
    irdl.attributes {"size" = %size}
    irdl.results(result: %result)
  }

  // The i64 vector 0, 1, ..., size - 1.
  irdl.operation @iota {
    %size = irdl.any  // A size.
    %result = irdl.base "!builtin.tensor"
    irdl.attributes {"size" = %size}
    irdl.results(result: %result)
  }

  //===-- Views -------------------------------------------------------------------------------===//

  // The same elements, in row-major order, under another shape.
  irdl.operation @reshape {
    %x = irdl.base "!builtin.tensor"
    %shape = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"shape" = %shape}
    irdl.results(result: %result)
  }

  // Axis i of the result is axis axes[i] of x.
  irdl.operation @permute {
    %x = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"axes" = %axes}
    irdl.results(result: %result)
  }

  // x stretched to a shape, as in NumPy.
  irdl.operation @broadcast {
    %x = irdl.base "!builtin.tensor"
    %shape = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"shape" = %shape}
    irdl.results(result: %result)
  }

  // Along each axis, shape[i] elements from starts[i] on, steps[i] apart.
  irdl.operation @slice {
    %x = irdl.base "!builtin.tensor"
    %starts = irdl.base "#builtin.array"
    %shape = irdl.base "#builtin.array"
    %steps = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"starts" = %starts, "shape" = %shape, "steps" = %steps}
    irdl.results(result: %result)
  }

  // Sliding windows over some axes, which come to count positions. A window's axes go last.
  irdl.operation @windows {
    %x = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.array"
    %window = irdl.base "#builtin.array"
    %strides = irdl.base "#builtin.array"
    %dilations = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {
      "axes" = %axes,
      "window" = %window,
      "strides" = %strides,
      "dilations" = %dilations
    }
    irdl.results(result: %result)
  }

  //===-- Indexing ----------------------------------------------------------------------------===//

  // x with copies of a scalar around each axis.
  irdl.operation @pad {
    %x = irdl.base "!builtin.tensor"
    %fill = irdl.base "!builtin.tensor"
    %before = irdl.base "#builtin.array"
    %after = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, fill: %fill)
    irdl.attributes {"before" = %before, "after" = %after}
    irdl.results(result: %result)
  }

  // The operands joined along an axis.
  irdl.operation @concat {
    %first = irdl.base "!builtin.tensor"
    %others = irdl.any  // Tensors of one type, or a bundle.
    %axis = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(first: %first, others: variadic %others)
    irdl.attributes {"axis" = %axis}
    irdl.results(result: %result)
  }

  // x[:, ..., i, j]: index tensors, broadcast together, for consecutive axes.
  irdl.operation @gather {
    %x = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    %axis = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, indices: variadic %indices)
    irdl.attributes {"axis" = %axis}
    irdl.results(result: %result)
  }

  // x with updates combined into the elements that a gather would pick.
  irdl.operation @scatter {
    %x = irdl.base "!builtin.tensor"
    %updates = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    %axis = irdl.base "#builtin.integer"
    %replace = irdl.is "replace"
    %add = irdl.is "add"
    %multiply = irdl.is "multiply"
    %maximum = irdl.is "maximum"
    %minimum = irdl.is "minimum"
    %combiner = irdl.any_of(%replace, %add, %multiply, %maximum, %minimum)
    irdl.operands(x: %x, updates: %updates, indices: variadic %indices)
    irdl.attributes {"axis" = %axis, "combiner" = %combiner}
    irdl.results(result: %x)
  }

  // Along each of some axes, sizes[i] elements from a start: a scalar, or one for each row.
  irdl.operation @dynamic_slice {
    %x = irdl.base "!builtin.tensor"
    %starts = irdl.any  // Tensors of one type, or a bundle.
    %axes = irdl.base "#builtin.array"
    %sizes = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, starts: variadic %starts)
    irdl.attributes {"axes" = %axes, "sizes" = %sizes}
    irdl.results(result: %result)
  }

  //===-- Buffers -----------------------------------------------------------------------------===//

  // What a buffer holds at this point of the program.
  irdl.operation @buffer_load {
    %buffer = irdl.base "!builtin.memref"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(buffer: %buffer)
    irdl.results(result: %result)
  }

  // Writes updates into the elements of a buffer that a gather would pick, in their order.
  irdl.operation @buffer_scatter {
    %buffer = irdl.base "!builtin.memref"
    %updates = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    %axis = irdl.base "#builtin.integer"
    irdl.operands(buffer: %buffer, updates: %updates, indices: variadic %indices)
    irdl.attributes {"axis" = %axis}
  }

  // Writes x into a strided window of a buffer. Each dynamic axis takes its start from an operand.
  irdl.operation @buffer_store {
    %buffer = irdl.base "!builtin.memref"
    %x = irdl.base "!builtin.tensor"
    %dynamic_starts = irdl.any  // Tensors of one type, or a bundle.
    %starts = irdl.base "#builtin.array"
    %steps = irdl.base "#builtin.array"
    %dynamic_axes = irdl.base "#builtin.array"
    irdl.operands(buffer: %buffer, x: %x, dynamic_starts: variadic %dynamic_starts)
    irdl.attributes {"starts" = %starts, "steps" = %steps, "dynamic_axes" = %dynamic_axes}
  }

  //===-- Reductions --------------------------------------------------------------------------===//

  // Folds some axes, which stay with size 1.
  irdl.operation @reduce {
    %x = irdl.base "!builtin.tensor"
    %sum = irdl.is "sum"
    %prod = irdl.is "prod"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %reducer = irdl.any_of(%sum, %prod, %max, %min)
    %axes = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"reducer" = %reducer, "axes" = %axes}
    irdl.results(result: %result)
  }

  // Like `reduce`, but one of the axes keeps a result for each block of its elements.
  irdl.operation @partial_reduce {
    %x = irdl.base "!builtin.tensor"
    %sum = irdl.is "sum"
    %prod = irdl.is "prod"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %reducer = irdl.any_of(%sum, %prod, %max, %min)
    %axes = irdl.base "#builtin.array"
    %axis = irdl.base "#builtin.integer"
    %block = irdl.any  // A size.
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"reducer" = %reducer, "axes" = %axes, "axis" = %axis, "block" = %block}
    irdl.results(result: %result)
  }

  // A max or min for which an empty axis is an error.
  irdl.operation @extremum {
    %x = irdl.base "!builtin.tensor"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %reducer = irdl.any_of(%max, %min)
    %axes = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"reducer" = %reducer, "axes" = %axes}
    irdl.results(result: %result)
  }

  // The i64 position of the first NaN, or else of the first extreme.
  irdl.operation @arg_extremum {
    %x = irdl.base "!builtin.tensor"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %reducer = irdl.any_of(%max, %min)
    %axis = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"reducer" = %reducer, "axis" = %axis}
    irdl.results(result: %result)
  }

  // The mean over some axes, which stay with size 1.
  irdl.operation @mean {
    %x = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"axes" = %axes}
    irdl.results(result: %result)
  }

  // The running fold along an axis, which includes each element itself.
  irdl.operation @scan {
    %x = irdl.base "!builtin.tensor"
    %sum = irdl.is "sum"
    %prod = irdl.is "prod"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %reducer = irdl.any_of(%sum, %prod, %max, %min)
    %axis = irdl.base "#builtin.integer"
    irdl.operands(x: %x)
    irdl.attributes {"reducer" = %reducer, "axis" = %axis}
    irdl.results(result: %x)
  }

  // The first count i64 positions of a stable sort of the last axis.
  irdl.operation @argsort {
    %x = irdl.base "!builtin.tensor"
    %true = irdl.is true
    %false = irdl.is false
    %descending = irdl.any_of(%true, %false)
    %count = irdl.any  // A size.
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"descending" = %descending, "count" = %count}
    irdl.results(result: %result)
  }

  //===-- Layers ------------------------------------------------------------------------------===//

  // [..., m, k] @ [..., k, n], with leading axes that broadcast.
  irdl.operation @matmul {
    %left = irdl.base "!builtin.tensor"
    %right = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, right: %right)
    irdl.results(result: %result)
  }

  // x, which a target rounds to float16 if it multiplies matrices faster so.
  irdl.operation @may_round {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The cross-correlation of padded NCHW images with OIHW filters.
  irdl.operation @conv2d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %stride = irdl.base "#builtin.array"
    %dilation = irdl.base "#builtin.array"
    %before = irdl.base "#builtin.array"
    %after = irdl.base "#builtin.array"
    %groups = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    irdl.attributes {
      "stride" = %stride,
      "dilation" = %dilation,
      "before" = %before,
      "after" = %after,
      "groups" = %groups
    }
    irdl.results(result: %result)
  }

  // The maximum or the sum of each window of padded NCHW images.
  irdl.operation @pool2d {
    %x = irdl.base "!builtin.tensor"
    %stride = irdl.base "#builtin.array"
    %dilation = irdl.base "#builtin.array"
    %before = irdl.base "#builtin.array"
    %after = irdl.base "#builtin.array"
    %max = irdl.is "max"
    %sum = irdl.is "sum"
    %reducer = irdl.any_of(%max, %sum)
    %window = irdl.base "#builtin.array"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {
      "stride" = %stride,
      "dilation" = %dilation,
      "before" = %before,
      "after" = %after,
      "reducer" = %reducer,
      "window" = %window
    }
    irdl.results(result: %result)
  }

  // Attention over [batch, heads, seq, head_dim]. The mask and the lengths follow, if present.
  irdl.operation @attention {
    %q = irdl.base "!builtin.tensor"
    %k = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %further = irdl.any  // Tensors of one type, or a bundle.
    %scale = irdl.any  // A float, or unit.
    %true = irdl.is true
    %false = irdl.is false
    %causal = irdl.any_of(%true, %false)
    %has_mask = irdl.any_of(%true, %false)
    %has_length = irdl.any_of(%true, %false)
    %result = irdl.base "!builtin.tensor"
    irdl.operands(q: %q, k: %k, v: %v, further: variadic %further)
    irdl.attributes {
      "scale" = %scale,
      "causal" = %causal,
      "has_mask" = %has_mask,
      "has_length" = %has_length
    }
    irdl.results(result: %result)
  }

  // exp(x) over its sum along an axis.
  irdl.operation @softmax {
    %x = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(x: %x)
    irdl.attributes {"axis" = %axis}
    irdl.results(result: %x)
  }

  // The logarithm of the softmax.
  irdl.operation @log_softmax {
    %x = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(x: %x)
    irdl.attributes {"axis" = %axis}
    irdl.results(result: %x)
  }

  // Scales the last axes to mean 0 and variance 1. A weight and a bias may follow.
  irdl.operation @layer_norm {
    %x = irdl.base "!builtin.tensor"
    %affine = irdl.any  // Tensors of one type, or a bundle.
    %eps = irdl.base "#builtin.float"
    %axis_count = irdl.base "#builtin.integer"
    irdl.operands(x: %x, affine: variadic %affine)
    irdl.attributes {"eps" = %eps, "axis_count" = %axis_count}
    irdl.results(result: %x)
  }

  // Scales the last axes to a mean square of 1. A weight and a bias may follow.
  irdl.operation @rms_norm {
    %x = irdl.base "!builtin.tensor"
    %affine = irdl.any  // Tensors of one type, or a bundle.
    %eps = irdl.base "#builtin.float"
    %axis_count = irdl.base "#builtin.integer"
    irdl.operands(x: %x, affine: variadic %affine)
    irdl.attributes {"eps" = %eps, "axis_count" = %axis_count}
    irdl.results(result: %x)
  }

  // max(x, 0), which keeps NaN.
  irdl.operation @relu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // 1 / (1 + exp(-x)).
  irdl.operation @sigmoid {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // x * sigmoid(x).
  irdl.operation @silu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // x times the normal distribution function of x.
  irdl.operation @gelu {
    %x = irdl.base "!builtin.tensor"
    %none = irdl.is "none"
    %tanh = irdl.is "tanh"
    %approximate = irdl.any_of(%none, %tanh)
    irdl.operands(x: %x)
    irdl.attributes {"approximate" = %approximate}
    irdl.results(result: %x)
  }

  //===-- Extensions --------------------------------------------------------------------------===//

  // An op from outside stagec. Its payload is JSON, and `using` lists the ways that it may run in.
  irdl.operation @extension {
    %inputs = irdl.any  // Tensors of one type, or a bundle.
    %family = irdl.base "#builtin.string"
    %payload = irdl.base "#builtin.string"
    %using = irdl.base "#builtin.array"
    %outputs = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(inputs: variadic %inputs)
    irdl.attributes {"family" = %family, "payload" = %payload, "using" = %using}
    irdl.results(outputs: variadic %outputs)
  }

  // One output of the elemental rule of such an op. Its operands broadcast.
  irdl.operation @extension_map {
    %first = irdl.base "!builtin.tensor"
    %others = irdl.any  // Tensors of one type, or a bundle.
    %family = irdl.base "#builtin.string"
    %payload = irdl.base "#builtin.string"
    %dtypes = irdl.base "#builtin.array"
    %output = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(first: %first, others: variadic %others)
    irdl.attributes {
      "family" = %family, "payload" = %payload, "dtypes" = %dtypes, "output" = %output
    }
    irdl.results(result: %result)
  }

  //===-- Ops that the compiler introduces ----------------------------------------------------===//

  // softmax(steps(q @ keys)) @ v, a block of keys at a time. The lengths, if present, and the
  // operands of steps such as "multiply:0" follow.
  irdl.operation @streamed_attention {
    %q = irdl.base "!builtin.tensor"
    %keys = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %further = irdl.any  // Tensors of one type, or a bundle.
    %steps = irdl.base "#builtin.array"
    %true = irdl.is true
    %false = irdl.is false
    %causal = irdl.any_of(%true, %false)
    %has_length = irdl.any_of(%true, %false)
    %empty_rows_are_zero = irdl.any_of(%true, %false)
    %result = irdl.base "!builtin.tensor"
    irdl.operands(q: %q, keys: %keys, v: %v, further: variadic %further)
    irdl.attributes {
      "steps" = %steps,
      "causal" = %causal,
      "has_length" = %has_length,
      "empty_rows_are_zero" = %empty_rows_are_zero
    }
    irdl.results(result: %result)
  }

  // A matmul whose right operand is cut into panels: [..., panels, k, panel_width].
  irdl.operation @packed_matmul {
    %left = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    %columns = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, panels: %panels)
    irdl.attributes {"columns" = %columns}
    irdl.results(result: %result)
  }

  // Matrices as 4-bit codes with a scale and an offset for each group, in words of int32.
  irdl.operation @quantize_int4 {
    %matrices = irdl.base "!builtin.tensor"
    %group_size = irdl.base "#builtin.integer"
    %lanes = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(matrices: %matrices)
    irdl.attributes {"group_size" = %group_size, "lanes" = %lanes}
    irdl.results(result: %result)
  }

  // A matmul whose right operand is the words of `quantize_int4`.
  irdl.operation @int4_matmul {
    %left = irdl.base "!builtin.tensor"
    %words = irdl.base "!builtin.tensor"
    %columns = irdl.base "#builtin.integer"
    %group_size = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, words: %words)
    irdl.attributes {"columns" = %columns, "group_size" = %group_size}
    irdl.results(result: %result)
  }

  // A 3x3 convolution of padded NHWC images by F(2x2, 3x3), over [16, panels, channels, width].
  // The filters' own taps may follow, as [9, panels, channels, width].
  irdl.operation @winograd_conv {
    %x = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    %taps = irdl.any  // Tensors of one type, or a bundle.
    %filters = irdl.base "#builtin.integer"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, panels: %panels, taps: variadic %taps)
    irdl.attributes {"filters" = %filters}
    irdl.results(result: %result)
  }

  // Ends the run with an error unless left == right, or else left >= right.
  irdl.operation @check_sizes {
    %left = irdl.any  // A size.
    %right = irdl.any  // A size.
    %true = irdl.is true
    %false = irdl.is false
    %is_equality = irdl.any_of(%true, %false)
    %is_range = irdl.any_of(%true, %false)
    %reason = irdl.base "#builtin.string"
    irdl.attributes {
      "left" = %left, "is_equality" = %is_equality, "right" = %right, "reason" = %reason,
      "is_range" = %is_range
    }
  }

  // Ends the run with an IndexError unless span elements from each index lie within extent.
  irdl.operation @check_indices {
    %indices = irdl.base "!builtin.tensor"
    %extent = irdl.any  // A size.
    %span = irdl.any  // A size.
    %true = irdl.is true
    %false = irdl.is false
    %is_length = irdl.any_of(%true, %false)
    irdl.operands(indices: %indices)
    irdl.attributes {"extent" = %extent, "span" = %span, "is_length" = %is_length}
  }

  //===-- Glue for func and scf ---------------------------------------------------------------===//

  // At the start of a region of scf.if or scf.while: the next parameter of the region's graph.
  irdl.operation @capture {
    %outer = irdl.any  // A tensor or a memref.
    %parameter = irdl.any  // A tensor or a memref.
    irdl.operands(outer: %outer)
    irdl.results(parameter: %parameter)
  }

  // The same value, with the sizes that a call or a yield states. They are compared at run time.
  irdl.operation @retype {
    %x = irdl.any  // A tensor or a memref.
    %result = irdl.any  // A tensor or a memref.
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  // A bool scalar as the condition of scf.if or scf.condition.
  irdl.operation @predicate {
    %x = irdl.is tensor<i1>
    %result = irdl.is i1
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  //===-- Elementwise -------------------------------------------------------------------------===//

  // Conversion to another element type.
  irdl.operation @cast {
    %x = irdl.base "!builtin.tensor"
    %dtype = irdl.base "#builtin.type"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.attributes {"dtype" = %dtype}
    irdl.results(result: %result)
  }

  // x where the condition holds, else y.
  irdl.operation @where {
    %condition = irdl.base "!builtin.tensor"
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(condition: %condition, x: %x, y: %y)
    irdl.results(result: %result)
  }

  // The functions below mean what they do in the Array API. First, those of one operand.

  irdl.operation @negative {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @abs {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @sign {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @floor {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @ceil {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @trunc {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @round {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @sqrt {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @rsqrt {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @exp {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @expm1 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @log {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @log1p {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @log2 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @log10 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @sin {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @cos {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @tan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @asin {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @acos {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @atan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @sinh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @cosh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @tanh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @asinh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @acosh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @atanh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @erf {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @erfc {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  irdl.operation @bitwise_invert {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // Functions of two operands, which have one element type and broadcast.

  irdl.operation @add {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @subtract {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @multiply {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @divide {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @floor_divide {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @remainder {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @pow {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @maximum {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @minimum {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @atan2 {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @hypot {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @logaddexp {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @copysign {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @nextafter {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @bitwise_and {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @bitwise_or {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @bitwise_xor {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @bitwise_left_shift {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @bitwise_right_shift {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  // Tests of one operand, which give i1 elements.

  irdl.operation @isnan {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @isinf {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @isfinite {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @signbit {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  // Comparisons, which broadcast and give i1 elements.

  irdl.operation @equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @not_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @less {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @less_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @greater {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @greater_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
  }
}
