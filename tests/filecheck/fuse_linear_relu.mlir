// RUN: stagec opt %s --to fuse | FileCheck %s

// The bias and the relu join the matmul that they read, though other ops stand between them.
// The relu that comes right after the matmul reads something else, and stays out.

// CHECK-LABEL: func.func @main
// CHECK-NOT:     stage.role = "kernel"
// CHECK:         %[[OTHER:.*]] = call @{{.*}}(%arg1) {{.*}}stage.role = "kernel"
// CHECK-NOT:     stage.role = "kernel"
// CHECK:         %[[Y:.*]] = call @[[LINEAR:.*]](%arg0, {{.*}}stage.role = "kernel"
// CHECK-NEXT:    return %[[Y]], %[[OTHER]]
// CHECK:       func.func private @[[LINEAR]](
// CHECK-NOT:     return
// CHECK:         %[[PRODUCT:.*]] = "stage.packed_matmul"
// CHECK-NOT:     return
// CHECK:         %[[SUM:.*]] = "stage.add"(%[[PRODUCT]],
// CHECK-NOT:     return
// CHECK:         %[[RELU:.*]] = "stage.where"({{.*}}, %[[SUM]])
// CHECK-NEXT:    return %[[RELU]]

!rows = tensor<?x32xf32, ["batch", 32]>

func.func @main(%x: !rows, %other: !rows) -> (!rows, !rows) {
  %weight = "stage.weight"() {weight_name = "weight", is_placeholder = false} : () -> tensor<32x32xf32>
  %bias = "stage.weight"() {weight_name = "bias", is_placeholder = false} : () -> tensor<32xf32>
  %product = "stage.matmul"(%x, %weight) : (!rows, tensor<32x32xf32>) -> !rows
  %neighbour = "stage.relu"(%other) : (!rows) -> !rows
  %sum = "stage.add"(%product, %bias) : (!rows, tensor<32xf32>) -> !rows
  %y = "stage.relu"(%sum) : (!rows) -> !rows
  return %y, %neighbour : !rows, !rows
}
