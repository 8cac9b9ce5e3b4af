stagec opt program.mlir --to fuse --vectors avx2 -o fused.mlir
