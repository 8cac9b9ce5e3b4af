// Tells an x86-64 core that it is in a spin loop.
llvm.func internal @pause() attributes {no_unwind} {
  llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()
  llvm.return
}
