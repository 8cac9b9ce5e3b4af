// RUN: stagec opt %s --to recognize | FileCheck %s

// Attention composed from matmuls and a hand-written softmax becomes one op that stores no scores.
// Where the weights are returned as well, they must be stored, so the matmuls stay.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[Y:.*]] = "stage.streamed_attention"(%arg0, %arg1, %arg2,
// CHECK-SAME:        steps = ["multiply:0"]
// CHECK-NEXT:    call @keeps_weights
// CHECK-NEXT:    return %[[Y]]
// CHECK-LABEL: func.func private @keeps_weights
// CHECK-NEXT:    "stage.matmul"
// CHECK-NEXT:    "stage.softmax"
// CHECK-NEXT:    "stage.matmul"

!rows = tensor<?x8xf32, ["seq", 8]>
!keys = tensor<8x?xf32, [8, "seq"]>
!scores = tensor<?x?xf32, ["seq", "seq"]>
!column = tensor<?x1xf32, ["seq", 1]>

func.func @main(%q: !rows, %keys: !keys, %v: !rows, %scale: tensor<f32>) -> (!rows, !rows, !scores) {
  %product = "stage.matmul"(%q, %keys) : (!rows, !keys) -> !scores
  %scores = "stage.multiply"(%product, %scale) : (!scores, tensor<f32>) -> !scores
  %peak = "stage.extremum"(%scores) {reducer = "max", axes = [1]} : (!scores) -> !column
  %shifted = "stage.subtract"(%scores, %peak) : (!scores, !column) -> !scores
  %powers = "stage.exp"(%shifted) : (!scores) -> !scores
  %total = "stage.reduce"(%powers) {reducer = "sum", axes = [1]} : (!scores) -> !column
  %weights = "stage.divide"(%powers, %total) : (!scores, !column) -> !scores
  %y = "stage.matmul"(%weights, %v) : (!scores, !rows) -> !rows
  %kept:2 = call @keeps_weights(%q, %keys, %v) : (!rows, !keys, !rows) -> (!rows, !scores)
  return %y, %kept#0, %kept#1 : !rows, !rows, !scores
}

func.func private @keeps_weights(%q: !rows, %keys: !keys, %v: !rows) -> (!rows, !scores) {
  %scores = "stage.matmul"(%q, %keys) : (!rows, !keys) -> !scores
  %weights = "stage.softmax"(%scores) {axis = 1} : (!scores) -> !scores
  %y = "stage.matmul"(%weights, %v) : (!scores, !rows) -> !rows
  return %y, %weights : !rows, !scores
}
