// RUN: stagec opt %s --to fuse | FileCheck %s

// Padding, windows, the contraction and the relu that reads it are one kernel. The relu that comes
// right after the convolution reads something else, and stays out.

// CHECK-LABEL: func.func @main
// CHECK-NOT:     stage.role = "kernel"
// CHECK:         %[[OTHER:.*]] = call @{{.*}}(%arg1) {{.*}}stage.role = "kernel"
// CHECK-NOT:     stage.role = "kernel"
// CHECK:         %[[Y:.*]] = call @[[CONV:.*]](%arg0, {{.*}}stage.role = "kernel"
// CHECK-NEXT:    return %[[Y]], %[[OTHER]]
// CHECK:       func.func private @[[CONV]](
// CHECK-NOT:     return
// CHECK:         "stage.windows"
// CHECK-NOT:     return
// CHECK:         "stage.packed_matmul"
// CHECK-NOT:     return
// CHECK:         "stage.where"

!images = tensor<2x3x8x8xf32>
!filters = tensor<16x3x3x3xf32>
!features = tensor<2x16x8x8xf32>

func.func @main(%x: !images, %other: !features) -> (!features, !features) {
  %weight = "stage.weight"() {weight_name = "weight", is_placeholder = false} : () -> !filters
  %features = "stage.conv2d"(%x, %weight)
      {stride = [1, 1], dilation = [1, 1], before = [1, 1], after = [1, 1], groups = 1}
      : (!images, !filters) -> !features
  %neighbour = "stage.relu"(%other) : (!features) -> !features
  %y = "stage.relu"(%features) : (!features) -> !features
  return %y, %neighbour : !features, !features
}
