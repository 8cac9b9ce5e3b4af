"""A function that is called three times and compiled once."""

from stagec import DeviceRef, DType, Tensor, TensorType, compilation


@compilation.as_subgraph
def double(x: Tensor) -> Tensor:
    return x * 2


def times_eight(x: Tensor) -> Tensor:
    for _ in range(3):
        x = double(x)
    return x


if __name__ == "__main__":
    staged = compilation.stage(times_eight)(TensorType(DType.float32, [4], DeviceRef.CPU()))
    print(staged)  # One function for `double`, and three calls of it.
    print(staged.compile()(Tensor([1.0, 2.0, 3.0, 4.0])).tolist())
