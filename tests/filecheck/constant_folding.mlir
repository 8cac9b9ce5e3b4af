// RUN: stagec opt %s --to simplify | FileCheck %s

// Ops on constants are computed, and exact identities vanish. x + 0.0 is none: it changes -0.0.

// CHECK-LABEL: func.func @main
// CHECK-NEXT:    %[[ZERO:.*]] = "stage.constant"() {data = dense<0.000000e+00>
// CHECK-NEXT:    %[[FOLDED:.*]] = "stage.constant"() {data = dense<[3.000000e+00, 6.000000e+00]>
// CHECK-NEXT:    %[[SUM:.*]] = "stage.add"(%arg0, %[[ZERO]])
// CHECK-NEXT:    return %[[FOLDED]], %arg0, %[[SUM]], %arg0

!pair = tensor<2xf32>
!scalar = tensor<f32>

func.func @main(%x: !pair) -> (!pair, !pair, !pair, !pair) {
  %zero = "stage.constant"() {data = dense<0.0> : !scalar} : () -> !scalar
  %one = "stage.constant"() {data = dense<1.0> : !scalar} : () -> !scalar
  %table = "stage.constant"() {data = dense<[1.0, 2.0]> : !pair} : () -> !pair
  %doubled = "stage.add"(%table, %table) : (!pair, !pair) -> !pair
  %tripled = "stage.add"(%doubled, %table) : (!pair, !pair) -> !pair
  %times_one = "stage.multiply"(%x, %one) : (!pair, !scalar) -> !pair
  %plus_zero = "stage.add"(%x, %zero) : (!pair, !scalar) -> !pair
  %row = "stage.reshape"(%x) {shape = [1, 2]} : (!pair) -> tensor<1x2xf32>
  %flat = "stage.reshape"(%row) {shape = [2]} : (tensor<1x2xf32>) -> !pair
  return %tripled, %times_one, %plus_zero, %flat : !pair, !pair, !pair, !pair
}
