#loc = loc(unknown)
module attributes {stage.device = "gpu:1:sm_90a", stage.dims = {seq = [1, 64]}, stage.signature = "{\22args\22: [\22x\22, \22\\u00e9\22]}", stage.version = 1 : i64} {
  func.func @main(%arg0: tensor<?x4xf32, ["batch", 4]> loc(unknown), %arg1: tensor<?xf32, ["seq"]> loc(unknown)) -> (tensor<?x4xf32, ["seq", 4]>, tensor<4xf32>) {
    %0 = call @block(%arg0) {stage.prefix = "layers.0."} : (tensor<?x4xf32, ["batch", 4]>) -> tensor<?x4xf32, ["batch", 4]> loc(#loc1)
    %1 = call @block(%0) {stage.prefix = "layers.1.", stage.ties = [["w", "shared", false]]} : (tensor<?x4xf32, ["batch", 4]>) -> tensor<?x4xf32, ["batch", 4]> loc(#loc2)
    %2 = call @wrapper(%1) {stage.prefix = "last."} : (tensor<?x4xf32, ["batch", 4]>) -> tensor<?x4xf32, ["batch", 4]> loc(#loc3)
    %3 = "stage.retype"(%2) : (tensor<?x4xf32, ["batch", 4]>) -> tensor<?x4xf32, ["seq", 4]> loc(#loc4)
    %4 = call @block_1(%3) {stage.prefix = "", stage.role = "kernel"} : (tensor<?x4xf32, ["seq", 4]>) -> tensor<?x4xf32, ["seq", 4]> loc(#loc4)
    %5 = call @folded() {stage.prefix = "", stage.role = "prepare"} : () -> tensor<4xf32> loc(#loc5)
    return %4, %5 : tensor<?x4xf32, ["seq", 4]>, tensor<4xf32> loc(#loc)
  } loc(#loc)
  func.func private @block(%arg0: tensor<?x4xf32, ["batch", 4]> loc(unknown)) -> tensor<?x4xf32, ["batch", 4]> {
    %0 = "stage.weight"() {is_placeholder = true, weight_name = "w"} : () -> tensor<4x4xf32> loc(#loc1)
    %1 = "stage.matmul"(%arg0, %0) : (tensor<?x4xf32, ["batch", 4]>, tensor<4x4xf32>) -> tensor<?x4xf32, ["batch", 4]> loc(#loc2)
    return %1 : tensor<?x4xf32, ["batch", 4]> loc(#loc)
  } loc(#loc)
  func.func private @wrapper(%arg0: tensor<?x4xf32, ["batch", 4]> loc(unknown)) -> tensor<?x4xf32, ["batch", 4]> attributes {no_inline} {
    %0 = call @block(%arg0) {stage.prefix = "a."} : (tensor<?x4xf32, ["batch", 4]>) -> tensor<?x4xf32, ["batch", 4]> loc(#loc1)
    return %0 : tensor<?x4xf32, ["batch", 4]> loc(#loc)
  } loc(#loc)
  func.func private @block_1(%arg0: tensor<?x4xf32, ["seq", 4]> loc(unknown)) -> tensor<?x4xf32, ["seq", 4]> {
    %0 = "stage.relu"(%arg0) : (tensor<?x4xf32, ["seq", 4]>) -> tensor<?x4xf32, ["seq", 4]> loc(#loc1)
    return %0 : tensor<?x4xf32, ["seq", 4]> loc(#loc)
  } loc(#loc)
  func.func private @folded() -> tensor<4xf32> {
    %0 = "stage.weight"() {is_placeholder = false, weight_name = "bias"} : () -> tensor<4xf32> loc(#loc1)
    return %0 : tensor<4xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
#loc1 = loc("model.py":10:0)
#loc2 = loc("model.py":11:0)
#loc3 = loc("model.py":12:0)
#loc4 = loc("model.py":13:0)
#loc5 = loc("model.py":14:0)
