stagec compile model.mlir --weights model.safetensors --target x86-64-v3
stagec run model.stagec tokens.npy mask.npy -o vectors.npy
stagec opt model.mlir --to fuse
