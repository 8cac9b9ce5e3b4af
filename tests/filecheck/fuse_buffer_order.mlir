// RUN: stagec opt %s --to fuse | FileCheck %s

// The old contents are used after the store, so they are saved before it.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[OLD:.*]] = call @{{.*}}(%arg0)
// CHECK-NEXT:    call @[[STORE:.*]]({{.*}}) {{.*}} -> ()
// CHECK-NEXT:    %[[Y:.*]] = call @subtract({{.*}}%[[OLD]]
// CHECK-NEXT:    return %[[Y]]
// CHECK:       func.func private @[[STORE]](
// CHECK-NEXT:    %[[EXP:.*]] = "stage.exp"
// CHECK-NEXT:    "stage.buffer_store"(%{{.*}}, %[[EXP]])

!row = tensor<64xf32>
!buffer = memref<64xf32>

func.func @main(%buffer: !buffer, %x: !row) -> !row {
  %old = "stage.buffer_load"(%buffer) : (!buffer) -> !row
  %exp = "stage.exp"(%x) : (!row) -> !row
  "stage.buffer_store"(%buffer, %exp) {starts = [0], steps = [1], dynamic_axes = []}
      : (!buffer, !row) -> ()
  %new = "stage.buffer_load"(%buffer) : (!buffer) -> !row
  %change = "stage.subtract"(%new, %old) : (!row, !row) -> !row
  return %change : !row
}
