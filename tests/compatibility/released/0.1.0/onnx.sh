stagec inspect model.onnx
stagec bench model.onnx --dim batch=1 --dim length=128
stagec compile model.onnx    # model.stagec runs with neither onnx nor MLIR, and gives a tuple.
