// The `stage` dialect: the tensor programs that stagec captures and optimizes.
// `make dialect` generates this file from the classes in stagec/ir/ops. Do not edit it.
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
// `irdl.any_of` of `irdl.base`. IRDL cannot declare an optional attribute either. stagec checks
// both when it imports a module, along with element types and shapes.

irdl.dialect @stage {
  // The elementwise function of this name.
  irdl.operation @abs {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @acos {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @acosh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @add {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The int64 position of the first "max" or "min" of `x` along `axis`, as `reducer` says.
  //
  // The first NaN wins, if there is one. The axis stays with size 1, and must not be empty.
  irdl.operation @arg_extremum {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.reducer.0 = irdl.is "max"
    %attr.reducer.1 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"reducer" = %attr.reducer, "axis" = %attr.axis}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The first `count` int64 positions of a stable sort of the last axis of `x`.
  //
  // The order ascends unless `descending` is set. NaN is greater than every number.
  irdl.operation @argsort {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.descending.0 = irdl.is true
    %attr.descending.1 = irdl.is false
    %attr.descending = irdl.any_of(%attr.descending.0, %attr.descending.1)
    %attr.count = irdl.any
    irdl.attributes {"descending" = %attr.descending, "count" = %attr.count}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @asin {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @asinh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @atan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @atan2 {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @atanh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // `softmax(q @ k.T * scale + mask) @ v`, over `[batch, heads, seq, head_dim]`.
  //
  // With `has_mask`, a bool or float mask follows `v`. With `has_length`, the last operand is the
  // number of filled keys in each batch row. A `scale` of None stands for `head_dim ** -0.5`, and
  // `causal` hides the keys that come after each query.
  irdl.operation @attention {
    %q = irdl.base "!builtin.tensor"
    %k = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %optional = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(q: %q, k: %k, v: %v, optional: variadic %optional)
    %attr.scale = irdl.any
    %attr.causal.0 = irdl.is true
    %attr.causal.1 = irdl.is false
    %attr.causal = irdl.any_of(%attr.causal.0, %attr.causal.1)
    %attr.has_mask.0 = irdl.is true
    %attr.has_mask.1 = irdl.is false
    %attr.has_mask = irdl.any_of(%attr.has_mask.0, %attr.has_mask.1)
    %attr.has_length.0 = irdl.is true
    %attr.has_length.1 = irdl.is false
    %attr.has_length = irdl.any_of(%attr.has_length.0, %attr.has_length.1)
    irdl.attributes {"scale" = %attr.scale, "causal" = %attr.causal, "has_mask" = %attr.has_mask, "has_length" = %attr.has_length}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The bits of `x` as a `dtype` of the same size. Neither may be bool.
  irdl.operation @bit_cast {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.dtype = irdl.base "#builtin.type"
    irdl.attributes {"dtype" = %attr.dtype}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_and {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_invert {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_left_shift {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_or {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_right_shift {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @bitwise_xor {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The columns at the `indices` of one matrix in `panels`, each as a row of `depth` float32s.
  //
  // The indices must have been checked. A negative one counts from the end.
  irdl.operation @block_lookup {
    %indices = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    irdl.operands(indices: %indices, panels: %panels)
    %attr.format = irdl.base "#builtin.string"
    %attr.depth = irdl.base "#builtin.integer"
    %attr.columns = irdl.base "#builtin.integer"
    irdl.attributes {"format" = %attr.format, "depth" = %attr.depth, "columns" = %attr.columns}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A float32 product with `panels` of `columns` columns. The depth is whole groups.
  //
  // With an `instruction`, `left` is the words that `rounding` makes, and each group is summed as
  // integers.
  irdl.operation @block_matmul {
    %left = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, panels: %panels)
    %attr.format = irdl.base "#builtin.string"
    %attr.columns = irdl.base "#builtin.integer"
    %attr.instruction = irdl.any
    irdl.attributes {"format" = %attr.format, "columns" = %attr.columns, "instruction" = %attr.instruction}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` stretched to `shape`, as in NumPy.
  irdl.operation @broadcast {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.shape = irdl.base "#builtin.array"
    irdl.attributes {"shape" = %attr.shape}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // What `buffer` holds at this point of the program.
  irdl.operation @buffer_load {
    %buffer = irdl.base "!builtin.memref"
    irdl.operands(buffer: %buffer)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Writes `updates`, in their order, where a `Gather` of `axis` and `indices` reads `buffer`.
  irdl.operation @buffer_scatter {
    %buffer = irdl.base "!builtin.memref"
    %updates = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(buffer: %buffer, updates: %updates, indices: variadic %indices)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"axis" = %attr.axis}
  }

  // Writes `x` into a window of `buffer`, which has the same rank.
  //
  // The window begins at `starts` and advances by `steps`. Each of `dynamic_axes` takes its start
  // from a further operand instead, as in `DynamicSlice`, and has a start of 0 and a step of 1 here.
  irdl.operation @buffer_store {
    %buffer = irdl.base "!builtin.memref"
    %x = irdl.base "!builtin.tensor"
    %dynamic_starts = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(buffer: %buffer, x: %x, dynamic_starts: variadic %dynamic_starts)
    %attr.starts = irdl.base "#builtin.array"
    %attr.steps = irdl.base "#builtin.array"
    %attr.dynamic_axes = irdl.base "#builtin.array"
    irdl.attributes {"starts" = %attr.starts, "steps" = %attr.steps, "dynamic_axes" = %attr.dynamic_axes}
  }

  // `x` converted to `dtype`.
  //
  // Integers wrap, and floats round to the nearest. From a float to an integer, the fraction is
  // dropped, values out of range saturate, and NaN gives 0.
  irdl.operation @cast {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.dtype = irdl.base "#builtin.type"
    irdl.attributes {"dtype" = %attr.dtype}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @ceil {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // Ends the run with an `IndexError` unless `span` elements from each index lie within `extent`.
  //
  // A negative one of the `indices` counts from the end, unless `is_length` is set.
  irdl.operation @check_indices {
    %indices = irdl.base "!builtin.tensor"
    irdl.operands(indices: %indices)
    %attr.extent = irdl.any
    %attr.span = irdl.any
    %attr.is_length.0 = irdl.is true
    %attr.is_length.1 = irdl.is false
    %attr.is_length = irdl.any_of(%attr.is_length.0, %attr.is_length.1)
    irdl.attributes {"extent" = %attr.extent, "span" = %attr.span, "is_length" = %attr.is_length}
  }

  // Ends the run with an error unless `left == right`, or without `is_equality`, `left >= right`.
  //
  // The error gives the `reason`. It is an `IndexError` if `is_range` is set, and else a
  // `ShapeError`. It states a `Check` that no other op makes, or one that applies only when a
  // branch or a loop runs.
  irdl.operation @check_sizes {
    %attr.left = irdl.any
    %attr.is_equality.0 = irdl.is true
    %attr.is_equality.1 = irdl.is false
    %attr.is_equality = irdl.any_of(%attr.is_equality.0, %attr.is_equality.1)
    %attr.right = irdl.any
    %attr.reason = irdl.base "#builtin.string"
    %attr.is_range.0 = irdl.is true
    %attr.is_range.1 = irdl.is false
    %attr.is_range = irdl.any_of(%attr.is_range.0, %attr.is_range.1)
    irdl.attributes {"left" = %attr.left, "is_equality" = %attr.is_equality, "right" = %attr.right, "reason" = %attr.reason, "is_range" = %attr.is_range}
  }

  // The operands joined along `axis`. Their other sizes are equal.
  irdl.operation @concat {
    %first = irdl.base "!builtin.tensor"
    %rest = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(first: %first, rest: variadic %rest)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"axis" = %attr.axis}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A tensor of `type` whose elements are the bytes `data`, in row-major order.
  irdl.operation @constant {
    %attr.data = irdl.base "#builtin.dense_int_or_fp_elements"
    irdl.attributes {"data" = %attr.data}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `Conv2d` over one spatial axis.
  irdl.operation @conv1d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The cross-correlation of the NCHW images `x` with the OIHW filters `weight`.
  //
  // The channels form `groups` groups that do not mix. `stride`, `dilation`, and the padding
  // `before` and `after` each have an entry for the height and one for the width.
  irdl.operation @conv2d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `Conv2d` over three spatial axes.
  irdl.operation @conv3d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `ConvTranspose2d` over one spatial axis.
  irdl.operation @conv_transpose1d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The sum of a copy of the IOHW filters `weight` for each pixel of the NCHW images `x`.
  //
  // Each copy is scaled by its pixel. The copies lie `stride` apart, and their taps `dilation`
  // apart. `before` and `after` are cut off the sum, and a negative one adds zeros to it. The
  // channels form `groups` groups that do not mix.
  irdl.operation @conv_transpose2d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `ConvTranspose2d` over three spatial axes.
  irdl.operation @conv_transpose3d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @copysign {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @cos {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @cosh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // A `Resize` of the part of `x` that `region` marks. A sample outside `x` is `fill`.
  //
  // `region` has a row of starts and a row of ends, with a column for each of `axes`, in which 0 is
  // the first element and 1 the last. It takes the place of `coordinates`.
  irdl.operation @crop_and_resize {
    %x = irdl.base "!builtin.tensor"
    %region = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, region: %region)
    %attr.axes = irdl.base "#builtin.array"
    %attr.sizes = irdl.base "#builtin.array"
    %attr.scales = irdl.base "#builtin.array"
    %attr.mode.0 = irdl.is "nearest"
    %attr.mode.1 = irdl.is "linear"
    %attr.mode.2 = irdl.is "cubic"
    %attr.mode.3 = irdl.is "area"
    %attr.mode = irdl.any_of(%attr.mode.0, %attr.mode.1, %attr.mode.2, %attr.mode.3)
    %attr.coordinates.0 = irdl.is "half_pixel"
    %attr.coordinates.1 = irdl.is "half_pixel_symmetric"
    %attr.coordinates.2 = irdl.is "pytorch_half_pixel"
    %attr.coordinates.3 = irdl.is "align_corners"
    %attr.coordinates.4 = irdl.is "asymmetric"
    %attr.coordinates.5 = irdl.is "tf_half_pixel_for_nn"
    %attr.coordinates = irdl.any_of(%attr.coordinates.0, %attr.coordinates.1, %attr.coordinates.2, %attr.coordinates.3, %attr.coordinates.4, %attr.coordinates.5)
    %attr.rounding.0 = irdl.is "round_prefer_floor"
    %attr.rounding.1 = irdl.is "round_prefer_ceil"
    %attr.rounding.2 = irdl.is "floor"
    %attr.rounding.3 = irdl.is "ceil"
    %attr.rounding.4 = irdl.is "ceil_if_shrinking"
    %attr.rounding = irdl.any_of(%attr.rounding.0, %attr.rounding.1, %attr.rounding.2, %attr.rounding.3, %attr.rounding.4)
    %attr.cubic_coefficient = irdl.base "#builtin.float"
    %attr.antialias.0 = irdl.is true
    %attr.antialias.1 = irdl.is false
    %attr.antialias = irdl.any_of(%attr.antialias.0, %attr.antialias.1)
    %attr.excludes_outside.0 = irdl.is true
    %attr.excludes_outside.1 = irdl.is false
    %attr.excludes_outside = irdl.any_of(%attr.excludes_outside.0, %attr.excludes_outside.1)
    %attr.convention.0 = irdl.is "onnx"
    %attr.convention.1 = irdl.is "pytorch"
    %attr.convention = irdl.any_of(%attr.convention.0, %attr.convention.1)
    %attr.fill = irdl.base "#builtin.float"
    irdl.attributes {"axes" = %attr.axes, "sizes" = %attr.sizes, "scales" = %attr.scales, "mode" = %attr.mode, "coordinates" = %attr.coordinates, "rounding" = %attr.rounding, "cubic_coefficient" = %attr.cubic_coefficient, "antialias" = %attr.antialias, "excludes_outside" = %attr.excludes_outside, "convention" = %attr.convention, "fill" = %attr.fill}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The float32 rows `(code - zero) * scale`, which have `depth` elements each.
  //
  // A row of the uint8 `packed` has whole blocks of codes, which fill each byte from its low bits.
  // `scales` and `zeros` are floats, with a column for each block. Without `zeros`, each is half the
  // range of a code. If it `allows_rounding`, a CPU may round each block of what multiplies these
  // rows to 8 bits.
  irdl.operation @decode_blocks {
    %packed = irdl.base "!builtin.tensor"
    %scales = irdl.base "!builtin.tensor"
    %zeros = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(packed: %packed, scales: %scales, zeros: variadic %zeros)
    %attr.bits = irdl.base "#builtin.integer"
    %attr.block_size = irdl.base "#builtin.integer"
    %attr.depth = irdl.base "#builtin.integer"
    %attr.allows_rounding.0 = irdl.is true
    %attr.allows_rounding.1 = irdl.is false
    %attr.allows_rounding = irdl.any_of(%attr.allows_rounding.0, %attr.allows_rounding.1)
    irdl.attributes {"bits" = %attr.bits, "block_size" = %attr.block_size, "depth" = %attr.depth, "allows_rounding" = %attr.allows_rounding}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A convolution of the channels-last images `x`, each filter of which reads a few channels.
  //
  // `taps` is `[*window, channels / groups, filters]`. The attributes are those of `Conv2d`, for
  // one to three spatial axes. The result of 16-bit operands is float32.
  irdl.operation @depthwise_conv {
    %x = irdl.base "!builtin.tensor"
    %taps = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, taps: %taps)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A new key for each of the int64 `numbers`. Its two words lie along a last axis.
  irdl.operation @derive_keys {
    %key = irdl.base "!builtin.tensor"
    %numbers = irdl.base "!builtin.tensor"
    irdl.operands(key: %key, numbers: %numbers)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The value of `size`, as an int64 scalar.
  irdl.operation @dim {
    %attr.size = irdl.any
    irdl.attributes {"size" = %attr.size}
    %result = irdl.is tensor<i64>
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @divide {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `StreamedAttention` whose products may use the `instruction`, one of `DOTS` for bfloat16.
  //
  // Its queries, keys and values are float32, and may be rounded to bfloat16. So may the weights of
  // the values, after they have been summed.
  irdl.operation @dot_attention {
    %q = irdl.base "!builtin.tensor"
    %keys = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %rest = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(q: %q, keys: %keys, v: %v, rest: variadic %rest)
    %attr.steps = irdl.base "#builtin.array"
    %attr.causal.0 = irdl.is true
    %attr.causal.1 = irdl.is false
    %attr.causal = irdl.any_of(%attr.causal.0, %attr.causal.1)
    %attr.has_length.0 = irdl.is true
    %attr.has_length.1 = irdl.is false
    %attr.has_length = irdl.any_of(%attr.has_length.0, %attr.has_length.1)
    %attr.empty_rows_are_zero.0 = irdl.is true
    %attr.empty_rows_are_zero.1 = irdl.is false
    %attr.empty_rows_are_zero = irdl.any_of(%attr.empty_rows_are_zero.0, %attr.empty_rows_are_zero.1)
    %attr.instruction = irdl.base "#builtin.string"
    irdl.attributes {"steps" = %attr.steps, "causal" = %attr.causal, "has_length" = %attr.has_length, "empty_rows_are_zero" = %attr.empty_rows_are_zero, "instruction" = %attr.instruction}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A matmul by the `instruction`, which is one of `DOTS`, with `columns` columns.
  //
  // The right operand is cut into panels, and the terms that one step multiplies stand side by side
  // in each column: `[..., panels, k / terms, panel_width * terms]`.
  irdl.operation @dot_matmul {
    %left = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, panels: %panels)
    %attr.columns = irdl.any
    %attr.instruction = irdl.base "#builtin.string"
    irdl.attributes {"columns" = %attr.columns, "instruction" = %attr.instruction}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Along `axes[i]` of `x`, `sizes[i]` elements from the run-time index `starts[i]` on.
  //
  // The starts are operands. Each is a scalar, or broadcasts against the other axes to give each row
  // its own.
  irdl.operation @dynamic_slice {
    %x = irdl.base "!builtin.tensor"
    %starts = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, starts: variadic %starts)
    %attr.axes = irdl.base "#builtin.array"
    %attr.sizes = irdl.base "#builtin.array"
    irdl.attributes {"axes" = %attr.axes, "sizes" = %attr.sizes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @erf {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @erfc {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @exp {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @expm1 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // One use of an extension op, which is named by its `family` id and its JSON `payload`.
  //
  // It runs in the first way of `using` that it has for the target. An empty `using` allows every
  // way, except the host's on a GPU.
  irdl.operation @extension {
    %operands = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(operands: variadic %operands)
    %attr.family = irdl.base "#builtin.string"
    %attr.payload = irdl.base "#builtin.string"
    %attr.using = irdl.base "#builtin.array"
    irdl.attributes {"family" = %attr.family, "payload" = %attr.payload, "using" = %attr.using}
    %outputs = irdl.any  // Tensors of one type, or a bundle.
    irdl.results(outputs: variadic %outputs)
  }

  // Output number `output` of an extension op's elemental rule, which gives values of `dtypes`.
  //
  // `family` and `payload` are those of `Extension`. The operands broadcast together.
  irdl.operation @extension_map {
    %first = irdl.base "!builtin.tensor"
    %others = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(first: %first, others: variadic %others)
    %attr.family = irdl.base "#builtin.string"
    %attr.payload = irdl.base "#builtin.string"
    %attr.dtypes = irdl.base "#builtin.array"
    %attr.output = irdl.base "#builtin.integer"
    irdl.attributes {"family" = %attr.family, "payload" = %attr.payload, "dtypes" = %attr.dtypes, "output" = %attr.output}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `Reduce` by "max" or "min" as users ask for it: an empty axis is an error.
  irdl.operation @extremum {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.reducer.0 = irdl.is "max"
    %attr.reducer.1 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1)
    %attr.axes = irdl.base "#builtin.array"
    irdl.attributes {"reducer" = %attr.reducer, "axes" = %attr.axes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Float32 `matrices`, `[..., depth, columns]`, rounded to panels for vectors of `lanes` lanes.
  //
  // Each group takes the scale, and the offset, that leave the least error among those it tries.
  irdl.operation @fit_blocks {
    %matrices = irdl.base "!builtin.tensor"
    irdl.operands(matrices: %matrices)
    %attr.format = irdl.base "#builtin.string"
    %attr.lanes = irdl.base "#builtin.integer"
    irdl.attributes {"format" = %attr.format, "lanes" = %attr.lanes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @floor {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @floor_divide {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The steps of a `Recurrence` that has one product in each, as one kernel.
  //
  // `inputs` is `[time, batch, directions, gates, units]`, and `matrices` is `[directions, gates *
  // units, units]`. The first states follow, then the vectors of the cell, and then the lengths.
  // The result begins with that of the `Recurrence`. Its further rows are working memory, in which
  // each direction of each batch row has room for its states, and for a second hidden one.
  irdl.operation @fused_recurrence {
    %inputs = irdl.base "!builtin.tensor"
    %matrices = irdl.base "!builtin.tensor"
    %rest = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(inputs: %inputs, matrices: %matrices, rest: variadic %rest)
    %attr.cell.0 = irdl.is "rnn"
    %attr.cell.1 = irdl.is "gru"
    %attr.cell.2 = irdl.is "lstm"
    %attr.cell = irdl.any_of(%attr.cell.0, %attr.cell.1, %attr.cell.2)
    %attr.direction.0 = irdl.is "forward"
    %attr.direction.1 = irdl.is "reverse"
    %attr.direction.2 = irdl.is "bidirectional"
    %attr.direction = irdl.any_of(%attr.direction.0, %attr.direction.1, %attr.direction.2)
    %attr.activations = irdl.base "#builtin.array"
    %attr.alphas = irdl.base "#builtin.array"
    %attr.betas = irdl.base "#builtin.array"
    %attr.clip = irdl.any
    %attr.linear_before_reset.0 = irdl.is true
    %attr.linear_before_reset.1 = irdl.is false
    %attr.linear_before_reset = irdl.any_of(%attr.linear_before_reset.0, %attr.linear_before_reset.1)
    %attr.input_forget.0 = irdl.is true
    %attr.input_forget.1 = irdl.is false
    %attr.input_forget = irdl.any_of(%attr.input_forget.0, %attr.input_forget.1)
    %attr.has_peepholes.0 = irdl.is true
    %attr.has_peepholes.1 = irdl.is false
    %attr.has_peepholes = irdl.any_of(%attr.has_peepholes.0, %attr.has_peepholes.1)
    %attr.has_lengths.0 = irdl.is true
    %attr.has_lengths.1 = irdl.is false
    %attr.has_lengths = irdl.any_of(%attr.has_lengths.0, %attr.has_lengths.1)
    irdl.attributes {"cell" = %attr.cell, "direction" = %attr.direction, "activations" = %attr.activations, "alphas" = %attr.alphas, "betas" = %attr.betas, "clip" = %attr.clip, "linear_before_reset" = %attr.linear_before_reset, "input_forget" = %attr.input_forget, "has_peepholes" = %attr.has_peepholes, "has_lengths" = %attr.has_lengths}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x[:, ..., i, j]`. The `indices` broadcast together, and index the axes from `axis` on.
  irdl.operation @gather {
    %x = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, indices: variadic %indices)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"axis" = %attr.axis}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` times the normal distribution function of `x`.
  //
  // `approximate` is "none" for the exact function, or "tanh" for its approximation by tanh.
  irdl.operation @gelu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.approximate.0 = irdl.is "none"
    %attr.approximate.1 = irdl.is "tanh"
    %attr.approximate = irdl.any_of(%attr.approximate.0, %attr.approximate.1)
    irdl.attributes {"approximate" = %attr.approximate}
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @greater {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @greater_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The images `x`, `[batch, channels, *sizes]`, sampled at the points of `grid`.
  //
  // `grid` is `[batch, *points, len(sizes)]`, and the output `[batch, channels, *points]`. A point
  // has its coordinates from the last axis to the first. They run from -1 to 1 over the centers of
  // the outermost elements if `align_corners` is set, and else over their edges. `mode` is
  // "nearest", "linear" or "cubic". `padding_mode` says what lies outside the image: "zeros", the
  // "border", or its "reflection".
  irdl.operation @grid_sample {
    %x = irdl.base "!builtin.tensor"
    %grid = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, grid: %grid)
    %attr.mode.0 = irdl.is "nearest"
    %attr.mode.1 = irdl.is "linear"
    %attr.mode.2 = irdl.is "cubic"
    %attr.mode = irdl.any_of(%attr.mode.0, %attr.mode.1, %attr.mode.2)
    %attr.padding_mode.0 = irdl.is "zeros"
    %attr.padding_mode.1 = irdl.is "border"
    %attr.padding_mode.2 = irdl.is "reflection"
    %attr.padding_mode = irdl.any_of(%attr.padding_mode.0, %attr.padding_mode.1, %attr.padding_mode.2)
    %attr.align_corners.0 = irdl.is true
    %attr.align_corners.1 = irdl.is false
    %attr.align_corners = irdl.any_of(%attr.align_corners.0, %attr.align_corners.1)
    irdl.attributes {"mode" = %attr.mode, "padding_mode" = %attr.padding_mode, "align_corners" = %attr.align_corners}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Scales each of `groups` groups of channels to a mean of 0 and a variance of 1.
  //
  // `x` is `[batch, channels, ...]`, and each example has its own statistics. `eps` is added to the
  // variance. A weight and then a bias may follow `x`, with an entry for each channel.
  irdl.operation @group_norm {
    %x = irdl.base "!builtin.tensor"
    %weight_and_bias = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, weight_and_bias: variadic %weight_and_bias)
    %attr.eps = irdl.base "#builtin.float"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"eps" = %attr.eps, "groups" = %attr.groups}
    irdl.results(result: %x)
  }

  // A float32 product of the `words` of a `RoundGroups` with a matrix of `columns` columns.
  //
  // The `instruction` sums the products of each group as integers. The panels hold 8-bit weights,
  // and are those of a `DotMatMul`.
  irdl.operation @grouped_matmul {
    %words = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    irdl.operands(words: %words, panels: %panels)
    %attr.columns = irdl.base "#builtin.integer"
    %attr.group_size = irdl.base "#builtin.integer"
    %attr.instruction = irdl.base "#builtin.string"
    irdl.attributes {"columns" = %attr.columns, "group_size" = %attr.group_size, "instruction" = %attr.instruction}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @hypot {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `GroupNorm` in which each channel is a group.
  irdl.operation @instance_norm {
    %x = irdl.base "!builtin.tensor"
    %weight_and_bias = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, weight_and_bias: variadic %weight_and_bias)
    %attr.eps = irdl.base "#builtin.float"
    irdl.attributes {"eps" = %attr.eps}
    irdl.results(result: %x)
  }

  // A matmul that sums in float32. `words` holds its right operand, of `columns` columns.
  irdl.operation @int4_matmul {
    %left = irdl.base "!builtin.tensor"
    %words = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, words: %words)
    %attr.columns = irdl.base "#builtin.integer"
    %attr.group_size = irdl.base "#builtin.integer"
    irdl.attributes {"columns" = %attr.columns, "group_size" = %attr.group_size}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `IntegerConv2d` over one spatial axis.
  irdl.operation @integer_conv1d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %zero = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight, zero: %zero)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `Conv2d` of `x - zero` with `weight`, as exact sums in int32.
  //
  // `x` and `weight` are 8-bit integers of either sign. `zero` is a scalar of the dtype of `x`.
  irdl.operation @integer_conv2d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %zero = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight, zero: %zero)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `IntegerConv2d` over three spatial axes.
  irdl.operation @integer_conv3d {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %zero = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, weight: %weight, zero: %zero)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.groups = irdl.base "#builtin.integer"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "groups" = %attr.groups}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `WinogradConv` of 8-bit integers `x` with int8 filters, as exact sums in int32.
  //
  // `taps` has the panels of each tap, with two channels side by side in each column:
  // `[9, panels, channels / 2, width * 2]`.
  irdl.operation @integer_winograd_conv {
    %x = irdl.base "!builtin.tensor"
    %taps = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, taps: %taps)
    %attr.filters = irdl.base "#builtin.integer"
    irdl.attributes {"filters" = %attr.filters}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The int64 vector 0, 1, ..., `size - 1`.
  irdl.operation @iota {
    %attr.size = irdl.any
    irdl.attributes {"size" = %attr.size}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @isfinite {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @isinf {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @isnan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Scales the last `axis_count` axes of `x` to a mean of 0 and a variance of 1.
  //
  // `eps` is added to the variance. A weight and then a bias may follow `x`, and broadcast to it.
  irdl.operation @layer_norm {
    %x = irdl.base "!builtin.tensor"
    %weight_and_bias = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, weight_and_bias: variadic %weight_and_bias)
    %attr.eps = irdl.base "#builtin.float"
    %attr.axis_count = irdl.base "#builtin.integer"
    irdl.attributes {"eps" = %attr.eps, "axis_count" = %attr.axis_count}
    irdl.results(result: %x)
  }

  // `x * negative_slope` where `x` is negative, and otherwise `x`.
  irdl.operation @leaky_relu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.negative_slope = irdl.base "#builtin.float"
    irdl.attributes {"negative_slope" = %attr.negative_slope}
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @less {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @less_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `RunNumbers`, found by a walk along the `ends`.
  irdl.operation @list_runs {
    %ends = irdl.base "!builtin.tensor"
    irdl.operands(ends: %ends)
    %attr.count = irdl.any
    irdl.attributes {"count" = %attr.count}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @log {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @log10 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @log1p {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @log2 {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The logarithm of the softmax of `x` along `axis`.
  irdl.operation @log_softmax {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"axis" = %attr.axis}
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @logaddexp {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `[..., m, k] @ [..., k, n]`, with leading axes that broadcast.
  //
  // Without an `accumulator`, the operands and the result have one dtype. With one, the products are
  // summed in that dtype, the result has it, and each operand may be narrower: a 16-bit float or
  // int8 for float32, and an 8-bit or 16-bit integer for int32.
  irdl.operation @matmul {
    %left = irdl.base "!builtin.tensor"
    %right = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, right: %right)
    // The attribute "accumulator" is optional.
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @maximum {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The float `x`, which a target may round to float16 if its matmuls gain by it. A GPU does.
  irdl.operation @may_round {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The mean of the float `x` over `axes`, which stay with size 1.
  irdl.operation @mean {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axes = irdl.base "#builtin.array"
    irdl.attributes {"axes" = %attr.axes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The first `count` values or positions of each row, from the `entries` of `SortBlocks`.
  //
  // Both ops have the same `descending`, `count`, `length`, `block` and `form`.
  irdl.operation @merge_blocks {
    %entries = irdl.base "!builtin.tensor"
    irdl.operands(entries: %entries)
    %attr.descending.0 = irdl.is true
    %attr.descending.1 = irdl.is false
    %attr.descending = irdl.any_of(%attr.descending.0, %attr.descending.1)
    %attr.count = irdl.any
    %attr.length = irdl.any
    %attr.block = irdl.any
    %attr.form.0 = irdl.is "values"
    %attr.form.1 = irdl.is "packed"
    %attr.form.2 = irdl.is "pairs"
    %attr.form = irdl.any_of(%attr.form.0, %attr.form.1, %attr.form.2)
    irdl.attributes {"descending" = %attr.descending, "count" = %attr.count, "length" = %attr.length, "block" = %attr.block, "form" = %attr.form}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @minimum {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The float64 sums of `x` and of its squares, over each `block` of pixels.
  //
  // `x` is `[batch, pixels, channels]`, and the output is `[batch, blocks, 2, channels]`.
  irdl.operation @moments {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.block = irdl.any
    irdl.attributes {"block" = %attr.block}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @multiply {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @negative {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @nextafter {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @normal_cdf {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @not_equal {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The `rows` of bytes that a GGUF file has, one for each column, as panels. None is rounded.
  irdl.operation @pack_blocks {
    %rows = irdl.base "!builtin.tensor"
    irdl.operands(rows: %rows)
    %attr.format = irdl.base "#builtin.string"
    %attr.lanes = irdl.base "#builtin.integer"
    irdl.attributes {"format" = %attr.format, "lanes" = %attr.lanes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The rows of codes that `DecodeBlocks` takes, one for each column, as panels. None is rounded.
  //
  // The `fields` have the format's dtype, and the shape `[fields, columns, groups]`.
  irdl.operation @pack_codes {
    %packed = irdl.base "!builtin.tensor"
    %fields = irdl.base "!builtin.tensor"
    irdl.operands(packed: %packed, fields: %fields)
    %attr.format = irdl.base "#builtin.string"
    %attr.lanes = irdl.base "#builtin.integer"
    irdl.attributes {"format" = %attr.format, "lanes" = %attr.lanes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The bool vector `mask` as bits, in a row of int64 words for each `BLOCK` of its elements.
  //
  // The last word of a row counts the bits that are set in the others.
  irdl.operation @pack_mask {
    %mask = irdl.base "!builtin.tensor"
    irdl.operands(mask: %mask)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A matmul whose right operand is cut into panels: `[..., panels, k, panel_width]`.
  //
  // The panels may hold more than `columns` columns. The operands may be narrower than the
  // `accumulator`, as for `MatMul`. Without one, it is the left operand's dtype.
  irdl.operation @packed_matmul {
    %left = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    irdl.operands(left: %left, panels: %panels)
    %attr.columns = irdl.base "#builtin.integer"
    // The attribute "accumulator" is optional.
    irdl.attributes {"columns" = %attr.columns}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `FusedRecurrence` whose `matrices` are the weight of a `PackedMatMul`, or of int4.
  //
  // The columns of that weight have `run` units of each gate in turn, and then the next `run` units.
  // With a `group_size` it is that of an `Int4MatMul`. With `has_scales`, a last operand has a
  // factor for each column.
  irdl.operation @packed_recurrence {
    %inputs = irdl.base "!builtin.tensor"
    %matrices = irdl.base "!builtin.tensor"
    %rest = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(inputs: %inputs, matrices: %matrices, rest: variadic %rest)
    %attr.cell.0 = irdl.is "rnn"
    %attr.cell.1 = irdl.is "gru"
    %attr.cell.2 = irdl.is "lstm"
    %attr.cell = irdl.any_of(%attr.cell.0, %attr.cell.1, %attr.cell.2)
    %attr.direction.0 = irdl.is "forward"
    %attr.direction.1 = irdl.is "reverse"
    %attr.direction.2 = irdl.is "bidirectional"
    %attr.direction = irdl.any_of(%attr.direction.0, %attr.direction.1, %attr.direction.2)
    %attr.activations = irdl.base "#builtin.array"
    %attr.alphas = irdl.base "#builtin.array"
    %attr.betas = irdl.base "#builtin.array"
    %attr.clip = irdl.any
    %attr.linear_before_reset.0 = irdl.is true
    %attr.linear_before_reset.1 = irdl.is false
    %attr.linear_before_reset = irdl.any_of(%attr.linear_before_reset.0, %attr.linear_before_reset.1)
    %attr.input_forget.0 = irdl.is true
    %attr.input_forget.1 = irdl.is false
    %attr.input_forget = irdl.any_of(%attr.input_forget.0, %attr.input_forget.1)
    %attr.has_peepholes.0 = irdl.is true
    %attr.has_peepholes.1 = irdl.is false
    %attr.has_peepholes = irdl.any_of(%attr.has_peepholes.0, %attr.has_peepholes.1)
    %attr.has_lengths.0 = irdl.is true
    %attr.has_lengths.1 = irdl.is false
    %attr.has_lengths = irdl.any_of(%attr.has_lengths.0, %attr.has_lengths.1)
    %attr.run = irdl.base "#builtin.integer"
    %attr.group_size = irdl.any
    %attr.has_scales.0 = irdl.is true
    %attr.has_scales.1 = irdl.is false
    %attr.has_scales = irdl.any_of(%attr.has_scales.0, %attr.has_scales.1)
    irdl.attributes {"cell" = %attr.cell, "direction" = %attr.direction, "activations" = %attr.activations, "alphas" = %attr.alphas, "betas" = %attr.betas, "clip" = %attr.clip, "linear_before_reset" = %attr.linear_before_reset, "input_forget" = %attr.input_forget, "has_peepholes" = %attr.has_peepholes, "has_lengths" = %attr.has_lengths, "run" = %attr.run, "group_size" = %attr.group_size, "has_scales" = %attr.has_scales}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` with `before[i]` and `after[i]` copies of the scalar `fill` around each axis `i`.
  irdl.operation @pad {
    %x = irdl.base "!builtin.tensor"
    %fill = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, fill: %fill)
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    irdl.attributes {"before" = %attr.before, "after" = %attr.after}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Like `Reduce`, but `axis`, one of `axes`, keeps a result for each `block` of its elements.
  irdl.operation @partial_reduce {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.reducer.0 = irdl.is "sum"
    %attr.reducer.1 = irdl.is "prod"
    %attr.reducer.2 = irdl.is "max"
    %attr.reducer.3 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1, %attr.reducer.2, %attr.reducer.3)
    %attr.axes = irdl.base "#builtin.array"
    %attr.axis = irdl.base "#builtin.integer"
    %attr.block = irdl.any
    irdl.attributes {"reducer" = %attr.reducer, "axes" = %attr.axes, "axis" = %attr.axis, "block" = %attr.block}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` with its axes in another order: axis `i` of the output is axis `axes[i]` of `x`.
  irdl.operation @permute {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axes = irdl.base "#builtin.array"
    irdl.attributes {"axes" = %attr.axes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A transposed convolution of the channels-last images `x`, without dilation.
  //
  // `taps` is `[groups, *window, panels, depth, width]`, with `filters` filters in each group. Along
  // the last spatial axis, each run of `joined` taps is one entry, with the filters of those taps
  // side by side. If the op `is_depthwise`, there is one group of depth 1, and each filter reads the
  // channel of its own number. `stride`, `before` and `after` are those of `ConvTranspose2d`. The
  // taps may have a narrower dtype than `x`.
  irdl.operation @phased_conv {
    %x = irdl.base "!builtin.tensor"
    %taps = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, taps: %taps)
    %attr.stride = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.filters = irdl.base "#builtin.integer"
    %attr.joined = irdl.base "#builtin.integer"
    %attr.is_depthwise.0 = irdl.is true
    %attr.is_depthwise.1 = irdl.is false
    %attr.is_depthwise = irdl.any_of(%attr.is_depthwise.0, %attr.is_depthwise.1)
    irdl.attributes {"stride" = %attr.stride, "before" = %attr.before, "after" = %attr.after, "filters" = %attr.filters, "joined" = %attr.joined, "is_depthwise" = %attr.is_depthwise}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `Pool2d` over one spatial axis.
  irdl.operation @pool1d {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.reducer.0 = irdl.is "max"
    %attr.reducer.1 = irdl.is "sum"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1)
    %attr.window = irdl.base "#builtin.array"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "reducer" = %attr.reducer, "window" = %attr.window}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The "max" or the "sum" of each `window` of the NCHW images `x`, as `reducer` says.
  //
  // `stride`, `dilation`, `before` and `after` are those of `Conv2d`. Padding never wins a maximum,
  // and adds nothing to a sum.
  irdl.operation @pool2d {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.reducer.0 = irdl.is "max"
    %attr.reducer.1 = irdl.is "sum"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1)
    %attr.window = irdl.base "#builtin.array"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "reducer" = %attr.reducer, "window" = %attr.window}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `Pool2d` over three spatial axes.
  irdl.operation @pool3d {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.stride = irdl.base "#builtin.array"
    %attr.dilation = irdl.base "#builtin.array"
    %attr.before = irdl.base "#builtin.array"
    %attr.after = irdl.base "#builtin.array"
    %attr.reducer.0 = irdl.is "max"
    %attr.reducer.1 = irdl.is "sum"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1)
    %attr.window = irdl.base "#builtin.array"
    irdl.attributes {"stride" = %attr.stride, "dilation" = %attr.dilation, "before" = %attr.before, "after" = %attr.after, "reducer" = %attr.reducer, "window" = %attr.window}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @pow {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Float32 `matrices` as int32 words of 4-bit codes, for vectors of `lanes` lanes.
  //
  // Each `group_size` rows of a column get a scale and an offset: the least-squares fit of the best
  // of `TRIALS`. A group that is not finite gets NaN as its scale.
  irdl.operation @quantize_int4 {
    %matrices = irdl.base "!builtin.tensor"
    irdl.operands(matrices: %matrices)
    %attr.group_size = irdl.base "#builtin.integer"
    %attr.lanes = irdl.base "#builtin.integer"
    irdl.attributes {"group_size" = %attr.group_size, "lanes" = %attr.lanes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Random bits of `shape` in the unsigned `dtype`. The counter is the row-major position.
  irdl.operation @random_bits {
    %key = irdl.base "!builtin.tensor"
    irdl.operands(key: %key)
    %attr.shape = irdl.base "#builtin.array"
    %attr.dtype = irdl.base "#builtin.type"
    irdl.attributes {"shape" = %attr.shape, "dtype" = %attr.dtype}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Gives the late symbol `size` the value of an int64 scalar.
  //
  // If that lies outside the symbol's bounds, the run ends with a `ShapeError` that gives `reason`.
  irdl.operation @read_size {
    %value = irdl.base "!builtin.tensor"
    irdl.operands(value: %value)
    %attr.size = irdl.any
    %attr.reason = irdl.base "#builtin.string"
    irdl.attributes {"size" = %attr.size, "reason" = %attr.reason}
  }

  // One layer of an RNN, a GRU or an LSTM, with the operands and attributes that ONNX gives it.
  //
  // After `hidden` come an LSTM's first memory, and as the flags say its peepholes, the matrix that
  // projects its hidden state, and the length of each row. The result is `[time + states, batch,
  // directions, units]`: the output of each step, and then each last state. A projected state is
  // filled up with zeros.
  irdl.operation @recurrence {
    %x = irdl.base "!builtin.tensor"
    %weights = irdl.base "!builtin.tensor"
    %matrices = irdl.base "!builtin.tensor"
    %biases = irdl.base "!builtin.tensor"
    %hidden = irdl.base "!builtin.tensor"
    %optional = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, weights: %weights, matrices: %matrices, biases: %biases, hidden: %hidden, optional: variadic %optional)
    %attr.cell.0 = irdl.is "rnn"
    %attr.cell.1 = irdl.is "gru"
    %attr.cell.2 = irdl.is "lstm"
    %attr.cell = irdl.any_of(%attr.cell.0, %attr.cell.1, %attr.cell.2)
    %attr.direction.0 = irdl.is "forward"
    %attr.direction.1 = irdl.is "reverse"
    %attr.direction.2 = irdl.is "bidirectional"
    %attr.direction = irdl.any_of(%attr.direction.0, %attr.direction.1, %attr.direction.2)
    %attr.activations = irdl.base "#builtin.array"
    %attr.alphas = irdl.base "#builtin.array"
    %attr.betas = irdl.base "#builtin.array"
    %attr.clip = irdl.any
    %attr.linear_before_reset.0 = irdl.is true
    %attr.linear_before_reset.1 = irdl.is false
    %attr.linear_before_reset = irdl.any_of(%attr.linear_before_reset.0, %attr.linear_before_reset.1)
    %attr.input_forget.0 = irdl.is true
    %attr.input_forget.1 = irdl.is false
    %attr.input_forget = irdl.any_of(%attr.input_forget.0, %attr.input_forget.1)
    %attr.has_peepholes.0 = irdl.is true
    %attr.has_peepholes.1 = irdl.is false
    %attr.has_peepholes = irdl.any_of(%attr.has_peepholes.0, %attr.has_peepholes.1)
    %attr.has_lengths.0 = irdl.is true
    %attr.has_lengths.1 = irdl.is false
    %attr.has_lengths = irdl.any_of(%attr.has_lengths.0, %attr.has_lengths.1)
    %attr.has_projection.0 = irdl.is true
    %attr.has_projection.1 = irdl.is false
    %attr.has_projection = irdl.any_of(%attr.has_projection.0, %attr.has_projection.1)
    irdl.attributes {"cell" = %attr.cell, "direction" = %attr.direction, "activations" = %attr.activations, "alphas" = %attr.alphas, "betas" = %attr.betas, "clip" = %attr.clip, "linear_before_reset" = %attr.linear_before_reset, "input_forget" = %attr.input_forget, "has_peepholes" = %attr.has_peepholes, "has_lengths" = %attr.has_lengths, "has_projection" = %attr.has_projection}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Folds the `axes` of `x`, which stay with size 1.
  //
  // `reducer` is "sum", "prod", "max" or "min". NaN wins a maximum or a minimum.
  irdl.operation @reduce {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.reducer.0 = irdl.is "sum"
    %attr.reducer.1 = irdl.is "prod"
    %attr.reducer.2 = irdl.is "max"
    %attr.reducer.3 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1, %attr.reducer.2, %attr.reducer.3)
    %attr.axes = irdl.base "#builtin.array"
    irdl.attributes {"reducer" = %attr.reducer, "axes" = %attr.axes}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `max(x, 0)`, which keeps NaN.
  irdl.operation @relu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @remainder {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elements of `x`, in row-major order, under another `shape`.
  irdl.operation @reshape {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.shape = irdl.base "#builtin.array"
    irdl.attributes {"shape" = %attr.shape}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` with `sizes[i]` elements along `axes[i]`, which are sampled at even steps.
  //
  // `mode` is "nearest", "linear", "cubic", or "area", which is an adaptive average pool. `scales`
  // has the factor of each axis, or is empty if the ratios of the sizes are the factors.
  // `coordinates`, `rounding`, `cubic_coefficient`, `antialias` and `excludes_outside` are the
  // attributes of ONNX's `Resize`. `convention` says whose arithmetic finds the positions, "onnx"
  // or "pytorch": their roundings differ, and so does what they do if a scale changes no size.
  irdl.operation @resize {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axes = irdl.base "#builtin.array"
    %attr.sizes = irdl.base "#builtin.array"
    %attr.scales = irdl.base "#builtin.array"
    %attr.mode.0 = irdl.is "nearest"
    %attr.mode.1 = irdl.is "linear"
    %attr.mode.2 = irdl.is "cubic"
    %attr.mode.3 = irdl.is "area"
    %attr.mode = irdl.any_of(%attr.mode.0, %attr.mode.1, %attr.mode.2, %attr.mode.3)
    %attr.coordinates.0 = irdl.is "half_pixel"
    %attr.coordinates.1 = irdl.is "half_pixel_symmetric"
    %attr.coordinates.2 = irdl.is "pytorch_half_pixel"
    %attr.coordinates.3 = irdl.is "align_corners"
    %attr.coordinates.4 = irdl.is "asymmetric"
    %attr.coordinates.5 = irdl.is "tf_half_pixel_for_nn"
    %attr.coordinates = irdl.any_of(%attr.coordinates.0, %attr.coordinates.1, %attr.coordinates.2, %attr.coordinates.3, %attr.coordinates.4, %attr.coordinates.5)
    %attr.rounding.0 = irdl.is "round_prefer_floor"
    %attr.rounding.1 = irdl.is "round_prefer_ceil"
    %attr.rounding.2 = irdl.is "floor"
    %attr.rounding.3 = irdl.is "ceil"
    %attr.rounding.4 = irdl.is "ceil_if_shrinking"
    %attr.rounding = irdl.any_of(%attr.rounding.0, %attr.rounding.1, %attr.rounding.2, %attr.rounding.3, %attr.rounding.4)
    %attr.cubic_coefficient = irdl.base "#builtin.float"
    %attr.antialias.0 = irdl.is true
    %attr.antialias.1 = irdl.is false
    %attr.antialias = irdl.any_of(%attr.antialias.0, %attr.antialias.1)
    %attr.excludes_outside.0 = irdl.is true
    %attr.excludes_outside.1 = irdl.is false
    %attr.excludes_outside = irdl.any_of(%attr.excludes_outside.0, %attr.excludes_outside.1)
    %attr.convention.0 = irdl.is "onnx"
    %attr.convention.1 = irdl.is "pytorch"
    %attr.convention = irdl.any_of(%attr.convention.0, %attr.convention.1)
    irdl.attributes {"axes" = %attr.axes, "sizes" = %attr.sizes, "scales" = %attr.scales, "mode" = %attr.mode, "coordinates" = %attr.coordinates, "rounding" = %attr.rounding, "cubic_coefficient" = %attr.cubic_coefficient, "antialias" = %attr.antialias, "excludes_outside" = %attr.excludes_outside, "convention" = %attr.convention}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A `Resize` whose scales are the operand `factors`, which has one for each of `axes`.
  //
  // Each of `sizes` is the old size times its factor, rounded down or to the nearest.
  irdl.operation @resize_by {
    %x = irdl.base "!builtin.tensor"
    %factors = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, factors: %factors)
    %attr.axes = irdl.base "#builtin.array"
    %attr.sizes = irdl.base "#builtin.array"
    %attr.scales = irdl.base "#builtin.array"
    %attr.mode.0 = irdl.is "nearest"
    %attr.mode.1 = irdl.is "linear"
    %attr.mode.2 = irdl.is "cubic"
    %attr.mode.3 = irdl.is "area"
    %attr.mode = irdl.any_of(%attr.mode.0, %attr.mode.1, %attr.mode.2, %attr.mode.3)
    %attr.coordinates.0 = irdl.is "half_pixel"
    %attr.coordinates.1 = irdl.is "half_pixel_symmetric"
    %attr.coordinates.2 = irdl.is "pytorch_half_pixel"
    %attr.coordinates.3 = irdl.is "align_corners"
    %attr.coordinates.4 = irdl.is "asymmetric"
    %attr.coordinates.5 = irdl.is "tf_half_pixel_for_nn"
    %attr.coordinates = irdl.any_of(%attr.coordinates.0, %attr.coordinates.1, %attr.coordinates.2, %attr.coordinates.3, %attr.coordinates.4, %attr.coordinates.5)
    %attr.rounding.0 = irdl.is "round_prefer_floor"
    %attr.rounding.1 = irdl.is "round_prefer_ceil"
    %attr.rounding.2 = irdl.is "floor"
    %attr.rounding.3 = irdl.is "ceil"
    %attr.rounding.4 = irdl.is "ceil_if_shrinking"
    %attr.rounding = irdl.any_of(%attr.rounding.0, %attr.rounding.1, %attr.rounding.2, %attr.rounding.3, %attr.rounding.4)
    %attr.cubic_coefficient = irdl.base "#builtin.float"
    %attr.antialias.0 = irdl.is true
    %attr.antialias.1 = irdl.is false
    %attr.antialias = irdl.any_of(%attr.antialias.0, %attr.antialias.1)
    %attr.excludes_outside.0 = irdl.is true
    %attr.excludes_outside.1 = irdl.is false
    %attr.excludes_outside = irdl.any_of(%attr.excludes_outside.0, %attr.excludes_outside.1)
    %attr.convention.0 = irdl.is "onnx"
    %attr.convention.1 = irdl.is "pytorch"
    %attr.convention = irdl.any_of(%attr.convention.0, %attr.convention.1)
    irdl.attributes {"axes" = %attr.axes, "sizes" = %attr.sizes, "scales" = %attr.scales, "mode" = %attr.mode, "coordinates" = %attr.coordinates, "rounding" = %attr.rounding, "cubic_coefficient" = %attr.cubic_coefficient, "antialias" = %attr.antialias, "excludes_outside" = %attr.excludes_outside, "convention" = %attr.convention}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Scales the last `axis_count` axes of `x` to a mean square of 1.
  //
  // `eps` is added to the mean square. A weight and then a bias may follow `x`, and broadcast to it.
  irdl.operation @rms_norm {
    %x = irdl.base "!builtin.tensor"
    %weight_and_bias = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, weight_and_bias: variadic %weight_and_bias)
    %attr.eps = irdl.base "#builtin.float"
    %attr.axis_count = irdl.base "#builtin.integer"
    irdl.attributes {"eps" = %attr.eps, "axis_count" = %attr.axis_count}
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @round {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The rows of `x` as words, each of which holds `terms` codes of -127 to 127.
  //
  // Each `group_size` elements share a scale, which is their largest magnitude over 127, or NaN if
  // that is not finite. Zeros fill up the last group. If it `is_paired`, a group's last word has two
  // sums of 16 bits: that of the first two codes of each word, and then that of the other two.
  irdl.operation @round_groups {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.group_size = irdl.base "#builtin.integer"
    %attr.terms = irdl.base "#builtin.integer"
    // The attribute "is_paired" is optional.
    irdl.attributes {"group_size" = %attr.group_size, "terms" = %attr.terms}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @rsqrt {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // For each of `count` elements, the int64 number of the run that it lies in.
  //
  // Run `i` stops before the element `ends[i]`, and those ascend. The last one takes the rest.
  irdl.operation @run_numbers {
    %ends = irdl.base "!builtin.tensor"
    irdl.operands(ends: %ends)
    %attr.count = irdl.any
    irdl.attributes {"count" = %attr.count}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The running fold of `x` by `reducer` along `axis`, which includes each element itself.
  irdl.operation @scan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.reducer.0 = irdl.is "sum"
    %attr.reducer.1 = irdl.is "prod"
    %attr.reducer.2 = irdl.is "max"
    %attr.reducer.3 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1, %attr.reducer.2, %attr.reducer.3)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"reducer" = %attr.reducer, "axis" = %attr.axis}
    irdl.results(result: %x)
  }

  // A `Scan` of `x` that is given the `totals` of each `block` of elements along `axis`.
  //
  // They are what `PartialReduce` gives for the same `reducer`, and float64 for a sum of floats.
  irdl.operation @scan_blocks {
    %x = irdl.base "!builtin.tensor"
    %totals = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, totals: %totals)
    %attr.reducer.0 = irdl.is "sum"
    %attr.reducer.1 = irdl.is "prod"
    %attr.reducer.2 = irdl.is "max"
    %attr.reducer.3 = irdl.is "min"
    %attr.reducer = irdl.any_of(%attr.reducer.0, %attr.reducer.1, %attr.reducer.2, %attr.reducer.3)
    %attr.axis = irdl.base "#builtin.integer"
    %attr.block = irdl.any
    irdl.attributes {"reducer" = %attr.reducer, "axis" = %attr.axis, "block" = %attr.block}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x` with `updates` combined, in their order, into the elements that `Gather` would pick.
  //
  // `axis` and `indices` are those of `Gather`. `combiner` is "replace", "add", "multiply",
  // "maximum" or "minimum". Each element's total is rounded to a 16-bit float only once.
  irdl.operation @scatter {
    %x = irdl.base "!builtin.tensor"
    %updates = irdl.base "!builtin.tensor"
    %indices = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, updates: %updates, indices: variadic %indices)
    %attr.axis = irdl.base "#builtin.integer"
    %attr.combiner.0 = irdl.is "replace"
    %attr.combiner.1 = irdl.is "add"
    %attr.combiner.2 = irdl.is "multiply"
    %attr.combiner.3 = irdl.is "maximum"
    %attr.combiner.4 = irdl.is "minimum"
    %attr.combiner = irdl.any_of(%attr.combiner.0, %attr.combiner.1, %attr.combiner.2, %attr.combiner.3, %attr.combiner.4)
    irdl.attributes {"axis" = %attr.axis, "combiner" = %attr.combiner}
    irdl.results(result: %x)
  }

  // `TruePositions` of a mask of `length` elements, from the `bits` that `PackMask` gives.
  irdl.operation @set_bits {
    %bits = irdl.base "!builtin.tensor"
    irdl.operands(bits: %bits)
    %attr.count = irdl.any
    %attr.length = irdl.any
    irdl.attributes {"count" = %attr.count, "length" = %attr.length}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `1 / (1 + exp(-x))`.
  irdl.operation @sigmoid {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @sign {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @signbit {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `x * sigmoid(x)`.
  irdl.operation @silu {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @sin {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @sinh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // Along each axis `i` of `x`, `shape[i]` elements from `starts[i]` on, `steps[i]` apart.
  irdl.operation @slice {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.starts = irdl.base "#builtin.array"
    %attr.shape = irdl.base "#builtin.array"
    %attr.steps = irdl.base "#builtin.array"
    irdl.attributes {"starts" = %attr.starts, "shape" = %attr.shape, "steps" = %attr.steps}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The int8 weight `x` itself, none of whose elements is larger in size than `PAIRED_LIMIT`.
  //
  // If a kernel relies on that, binding checks it.
  irdl.operation @small_weight {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // `exp(x)` divided by its sum along `axis`.
  irdl.operation @softmax {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axis = irdl.base "#builtin.integer"
    irdl.attributes {"axis" = %attr.axis}
    irdl.results(result: %x)
  }

  // The elements of `x` in the order that `ArgSort` gives its last axis.
  irdl.operation @sort {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.descending.0 = irdl.is true
    %attr.descending.1 = irdl.is false
    %attr.descending = irdl.any_of(%attr.descending.0, %attr.descending.1)
    irdl.attributes {"descending" = %attr.descending}
    irdl.results(result: %x)
  }

  // The first `count` entries of each `block` of the last axis of `x`, in order.
  //
  // That axis has `length` elements. The order is that of `ArgSort`, and ascends unless
  // `descending` is set. `form` says what an entry is: "values", "packed" or "pairs".
  irdl.operation @sort_blocks {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.descending.0 = irdl.is true
    %attr.descending.1 = irdl.is false
    %attr.descending = irdl.any_of(%attr.descending.0, %attr.descending.1)
    %attr.count = irdl.any
    %attr.length = irdl.any
    %attr.block = irdl.any
    %attr.form.0 = irdl.is "values"
    %attr.form.1 = irdl.is "packed"
    %attr.form.2 = irdl.is "pairs"
    %attr.form = irdl.any_of(%attr.form.0, %attr.form.1, %attr.form.2)
    irdl.attributes {"descending" = %attr.descending, "count" = %attr.count, "length" = %attr.length, "block" = %attr.block, "form" = %attr.form}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @sqrt {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // `x` itself, from memory. No kernel that reads the output computes `x`, or rearranges it.
  irdl.operation @stored {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // `softmax(steps(q @ keys)) @ v`, computed a block of keys at a time.
  //
  // `steps` are elementwise functions of the scores, such as "multiply:0". The operands are `q`, the
  // transposed `keys` and `v`, then with `has_length` the number of filled keys (shaped like the
  // leading axes), then the other operands of each step in turn. `causal` is that of `Attention`.
  // With `empty_rows_are_zero`, a query that sees no key gives zeros and not NaN.
  irdl.operation @streamed_attention {
    %q = irdl.base "!builtin.tensor"
    %keys = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %rest = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(q: %q, keys: %keys, v: %v, rest: variadic %rest)
    %attr.steps = irdl.base "#builtin.array"
    %attr.causal.0 = irdl.is true
    %attr.causal.1 = irdl.is false
    %attr.causal = irdl.any_of(%attr.causal.0, %attr.causal.1)
    %attr.has_length.0 = irdl.is true
    %attr.has_length.1 = irdl.is false
    %attr.has_length = irdl.any_of(%attr.has_length.0, %attr.has_length.1)
    %attr.empty_rows_are_zero.0 = irdl.is true
    %attr.empty_rows_are_zero.1 = irdl.is false
    %attr.empty_rows_are_zero = irdl.any_of(%attr.empty_rows_are_zero.0, %attr.empty_rows_are_zero.1)
    irdl.attributes {"steps" = %attr.steps, "causal" = %attr.causal, "has_length" = %attr.has_length, "empty_rows_are_zero" = %attr.empty_rows_are_zero}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @subtract {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @tan {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The elementwise function of this name.
  irdl.operation @tanh {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The 64 bits that the cipher Threefry-2x32 makes of a key and a counter, first word highest.
  //
  // The operands are uint32, and broadcast together.
  irdl.operation @threefry {
    %key0 = irdl.base "!builtin.tensor"
    %key1 = irdl.base "!builtin.tensor"
    %high = irdl.base "!builtin.tensor"
    %low = irdl.base "!builtin.tensor"
    irdl.operands(key0: %key0, key1: %key1, high: %high, low: %low)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // `sqrt(2) * erfinv(x)`, which is normal if `x` is uniform between -1 and 1.
  //
  // `|x|` must be below 1. The relative error is below 1e-6 in float32, and 1e-14 in float64.
  irdl.operation @to_normal {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // The int64 positions of the first `count` true elements of the bool vector `mask`, in order.
  //
  // If it has fewer, the last position of `mask` stands for the others.
  irdl.operation @true_positions {
    %mask = irdl.base "!builtin.tensor"
    irdl.operands(mask: %mask)
    %attr.count = irdl.any
    irdl.attributes {"count" = %attr.count}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @trunc {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %x)
  }

  // A tensor of `type` that is bound by `weight_name`.
  //
  // With `is_placeholder`, each call site of the body that holds the op puts its prefix before the
  // name.
  irdl.operation @weight {
    %attr.weight_name = irdl.base "#builtin.string"
    %attr.is_placeholder.0 = irdl.is true
    %attr.is_placeholder.1 = irdl.is false
    %attr.is_placeholder = irdl.any_of(%attr.is_placeholder.0, %attr.is_placeholder.1)
    irdl.attributes {"weight_name" = %attr.weight_name, "is_placeholder" = %attr.is_placeholder}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // The elementwise function of this name.
  irdl.operation @where {
    %condition = irdl.base "!builtin.tensor"
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    irdl.operands(condition: %condition, x: %x, y: %y)
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // Sliding windows over some `axes` of `x`.
  //
  // Along `axes[i]`, a window has `window[i]` elements that are `dilations[i]` apart, and it moves
  // by `strides[i]`. In the output that axis counts the window's positions, and the window's own
  // axes go last.
  irdl.operation @windows {
    %x = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    %attr.axes = irdl.base "#builtin.array"
    %attr.window = irdl.base "#builtin.array"
    %attr.strides = irdl.base "#builtin.array"
    %attr.dilations = irdl.base "#builtin.array"
    irdl.attributes {"axes" = %attr.axes, "window" = %attr.window, "strides" = %attr.strides, "dilations" = %attr.dilations}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

  // A 3x3 convolution of the padded NHWC images `x` with `filters` filters, by F(2x2, 3x3).
  //
  // `panels` holds the 16 transforms of the filters: `[16, panels, channels, width]`. `taps` holds
  // their 9 taps likewise, for the outputs that have to be computed directly. A saved module may
  // lack the taps, and can then be read but not run.
  irdl.operation @winograd_conv {
    %x = irdl.base "!builtin.tensor"
    %panels = irdl.base "!builtin.tensor"
    %taps = irdl.any  // Tensors of one type, or a bundle.
    irdl.operands(x: %x, panels: %panels, taps: variadic %taps)
    %attr.filters = irdl.base "#builtin.integer"
    irdl.attributes {"filters" = %attr.filters}
    %result = irdl.base "!builtin.tensor"
    irdl.results(result: %result)
  }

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
}
