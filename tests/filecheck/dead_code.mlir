// RUN: stagec opt %s --to simplify | FileCheck %s --implicit-check-not=stage.sin --implicit-check-not=@pure

// What no result depends on goes, in bodies too. A call that writes a buffer stays.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    call @writes(%arg0, %arg1)
// CHECK-NEXT:    return %arg0
// CHECK-LABEL: func.func private @writes
// CHECK-NEXT:    "stage.buffer_store"(%arg1, %arg0)

!row = tensor<4xf32>

func.func @main(%x: !row, %buffer: memref<4xf32>) -> !row {
  %sine = "stage.sin"(%x) : (!row) -> !row
  %unused = call @pure(%sine) : (!row) -> !row
  %ignored = call @writes(%x, %buffer) : (!row, memref<4xf32>) -> !row
  return %x : !row
}

func.func private @pure(%x: !row) -> !row {
  %y = "stage.exp"(%x) : (!row) -> !row
  return %y : !row
}

func.func private @writes(%x: !row, %buffer: memref<4xf32>) -> !row {
  %sine = "stage.sin"(%x) : (!row) -> !row
  "stage.buffer_store"(%buffer, %x) {starts = [0], steps = [1], dynamic_axes = []}
      : (memref<4xf32>, !row) -> ()
  return %x : !row
}
