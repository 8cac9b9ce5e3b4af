#loc = loc(unknown)
module attributes {stage.device = "cpu", stage.dims = {"'#0'" = [1]}, stage.signature = "{\22arguments\22:{\22x\22:\22tensor\22},\22positional\22:1,\22result\22:\22tensor\22,\22numbers\22:[]}", stage.version = 1 : i64} {
  func.func @lambda(%arg0: tensor<?xf32, ["'#0'"]> loc(unknown)) -> tensor<?xf32, ["'#0' - 1"]> {
    %0 = "stage.slice"(%arg0) {shape = ["'#0' - 1"], starts = [1], steps = [1]} : (tensor<?xf32, ["'#0'"]>) -> tensor<?xf32, ["'#0' - 1"]> loc(#loc1)
    %1 = "stage.constant"() {data = dense<2.000000e+00> : tensor<f32>} : () -> tensor<f32> loc(#loc1)
    %2 = "stage.multiply"(%0, %1) : (tensor<?xf32, ["'#0' - 1"]>, tensor<f32>) -> tensor<?xf32, ["'#0' - 1"]> loc(#loc1)
    return %2 : tensor<?xf32, ["'#0' - 1"]> loc(#loc)
  } loc(#loc)
} loc(#loc)
#loc1 = loc("model.py":4:0)
