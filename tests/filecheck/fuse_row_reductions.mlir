// RUN: stagec opt %s --to fuse | FileCheck %s

// Both reductions of a layer norm and the ops around them are one kernel over rows.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[Y:.*]] = call @[[NORM:.*]](%arg0, %arg1)
// CHECK-NEXT:    return %[[Y]]
// CHECK:       func.func private @[[NORM]](
// CHECK:         "stage.add"(%arg0, %arg1)
// CHECK-COUNT-2: "stage.reduce"
// CHECK:         "stage.rsqrt"
// CHECK-NOT:   func.func

!rows = tensor<?x64xf32, ["batch", 64]>

func.func @main(%x: !rows, %residual: !rows) -> !rows {
  %sum = "stage.add"(%x, %residual) : (!rows, !rows) -> !rows
  %y = "stage.layer_norm"(%sum) {eps = 1.0e-5, axis_count = 1} : (!rows) -> !rows
  return %y : !rows
}
