// RUN: stagec opt %s --to simplify | FileCheck %s

// Equal nodes merge. Loads of a buffer merge too, but never across a store.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[EXP:.*]] = "stage.exp"(%arg0)
// CHECK-NEXT:    %[[OLD:.*]] = "stage.buffer_load"(%arg1)
// CHECK-NEXT:    %[[A:.*]] = "stage.subtract"(%[[EXP]], %[[OLD]])
// CHECK-NEXT:    %[[B:.*]] = "stage.subtract"(%[[OLD]], %[[EXP]])
// CHECK-NEXT:    "stage.buffer_store"(%arg1, %[[A]])
// CHECK-NEXT:    %[[NEW:.*]] = "stage.buffer_load"(%arg1)
// CHECK-NEXT:    return %[[B]], %[[NEW]]

!row = tensor<?xf32, ["n"]>
!buffer = memref<?xf32, {shape = ["n"]}>

func.func @main(%x: !row, %buffer: !buffer) -> (!row, !row) {
  %exp = "stage.exp"(%x) : (!row) -> !row
  %exp_again = "stage.exp"(%x) : (!row) -> !row
  %old = "stage.buffer_load"(%buffer) : (!buffer) -> !row
  %old_again = "stage.buffer_load"(%buffer) : (!buffer) -> !row
  %a = "stage.subtract"(%exp, %old) : (!row, !row) -> !row
  %b = "stage.subtract"(%old_again, %exp_again) : (!row, !row) -> !row
  "stage.buffer_store"(%buffer, %a) {starts = [0], steps = [1], dynamic_axes = []}
      : (!buffer, !row) -> ()
  %new = "stage.buffer_load"(%buffer) : (!buffer) -> !row
  return %b, %new : !row, !row
}
