// RUN: stagec opt %s --to codegen --vectors avx2 | FileCheck %s --check-prefix=KERNEL -DLANES=8
// RUN: stagec opt %s --to codegen --vectors neon | FileCheck %s --check-prefix=KERNEL -DLANES=4
// RUN: stagec opt %s --to llvm --vectors avx2 | FileCheck %s --check-prefix=LLVM --implicit-check-not="{{ (scf|arith|vector|math|func)\.}}"
// RUN: stagec opt %s --to llvm-ir --vectors avx2 | FileCheck %s --check-prefix=IR

// A kernel is a loop over explicit vectors of the target's width, and ends as llvm ops alone.

// KERNEL: scf.for
// KERNEL: arith.mulf {{.*}} : vector<[[LANES]]xf32>

// LLVM: llvm.func
// LLVM: llvm.fmul {{.*}} : vector<8xf32>

// IR: define {{.*}} @
// IR: fmul {{.*}}<8 x float>

!row = tensor<?xf32, ["n"]>

func.func @main(%x: !row, %y: !row) -> !row {
  %product = "stage.multiply"(%x, %y) : (!row, !row) -> !row
  return %product : !row
}
