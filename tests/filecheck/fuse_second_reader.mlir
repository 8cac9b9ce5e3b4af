// RUN: stagec opt %s --to fuse | FileCheck %s

// The product is returned as well as read, so it is stored, and computed only once.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[T:.*]] = call @matmul(%arg0, %arg1)
// CHECK-NEXT:    %[[Y:.*]] = call @{{.*}}(%[[T]])
// CHECK-NEXT:    return %[[T]], %[[Y]]
// CHECK:         "stage.matmul"
// CHECK-NOT:     "stage.matmul"

!matrix = tensor<32x32xf32>

func.func @main(%a: !matrix, %b: !matrix) -> (!matrix, !matrix) {
  %t = "stage.matmul"(%a, %b) : (!matrix, !matrix) -> !matrix
  %relu = "stage.relu"(%t) : (!matrix) -> !matrix
  %y = "stage.add"(%t, %relu) : (!matrix, !matrix) -> !matrix
  return %t, %y : !matrix, !matrix
}
