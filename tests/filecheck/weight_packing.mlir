// RUN: stagec opt %s --to prepare --vectors avx2 | FileCheck %s -DPANELS=3x8x16xf32
// RUN: stagec opt %s --to prepare --vectors avx512 | FileCheck %s -DPANELS=1x8x48xf32

// A weight is transposed and cut into panels once, at binding. The body stays shared. A panel has
// two vectors, unless one of three holds all the columns.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    call @linear(%arg0) {stage.prefix = "first."}
// CHECK-NEXT:    call @linear(%arg0) {stage.prefix = "second."}
// CHECK-LABEL: func.func private @linear
// CHECK-NEXT:    %[[WEIGHT:.*]] = "stage.weight"()
// CHECK-NEXT:    %[[PACKED:.*]] = call @prepare(%[[WEIGHT]])
// CHECK-SAME:        stage.role = "prepare"
// CHECK-SAME:        -> tensor<[[PANELS]]>
// CHECK-NEXT:    "stage.packed_matmul"(%arg0, %[[PACKED]]) {accumulator = f32, columns = 40 : i64}
// CHECK-NEXT:    return
// CHECK-LABEL: func.func private @prepare
// CHECK:         "stage.permute"(%arg0) {axes = [1, 0]}

!input = tensor<?x8xf32, ["batch", 8]>
!output = tensor<?x40xf32, ["batch", 40]>

func.func @main(%x: !input) -> (!output, !output) {
  %a = call @linear(%x) {stage.prefix = "first."} : (!input) -> !output
  %b = call @linear(%x) {stage.prefix = "second."} : (!input) -> !output
  return %a, %b : !output, !output
}

func.func private @linear(%x: !input) -> !output {
  %weight = "stage.weight"() {weight_name = "weight", is_placeholder = true} : () -> tensor<40x8xf32>
  %columns = "stage.permute"(%weight) {axes = [1, 0]} : (tensor<40x8xf32>) -> tensor<8x40xf32>
  %y = "stage.matmul"(%x, %columns) : (!input, tensor<8x40xf32>) -> !output
  return %y : !output
}
