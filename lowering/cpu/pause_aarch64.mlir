// Tells an AArch64 core that it is in a spin loop.
llvm.func internal @pause() attributes {no_unwind} {
  %yield = arith.constant 1 : i32
  llvm.call_intrinsic "llvm.aarch64.hint"(%yield) : (i32) -> ()
  llvm.return
}
