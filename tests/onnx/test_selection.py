"""The ops that select by data, and read regions of images, give ONNX Runtime's values."""

import numpy as np
import onnx
import pytest

from tests.onnx.nodes import compare, compare_node, model_with, node
from tests.onnx.quantized_models import RANDOM, floats
from tests.onnx.texts import ints

sweep = pytest.mark.sweep


def test_nonzero_and_compress_serve_every_count():
    nodes = [node("NonZero", "x"), node("Compress", "x,mask", "z", axis=-1)]
    x, mask = np.maximum(floats(3, 5), 0), floats(9) > 0
    model = model_with(nodes, {"x": (x, ["n", 5]), "mask": (mask, ["m"])}, ["y", "z"])
    compare(model, {"x": x, "mask": mask}, {"x": 0 * x[:2], "mask": mask[:3]})


@sweep
def test_nonzero_of_a_scalar_has_one_row():
    compare_node("NonZero", {"x": np.array(3, np.float32)})


@sweep
@pytest.mark.parametrize("attributes", [{"sorted": 0}, {"axis": 1}, {"axis": 0, "sorted": 0}])
def test_unique(attributes):
    only = node("Unique", "x", "y,firsts,inverse,counts", **attributes)
    x = RANDOM.integers(-1, 1, (3, 4, 3))[RANDOM.integers(0, 3, 9)][:, RANDOM.integers(0, 4, 7)]
    model = model_with([only], {"x": (x, ["a", "b", "c"])}, only.output)
    compare(model, {"x": x}, {"x": x[:1, :, :1]})


def detections(images, classes, count):
    centers, sizes = RANDOM.uniform(0, 9, (2, images, count, 2)).astype(np.float32)
    scores = np.round(RANDOM.uniform(-0.2, 1, (images, classes, count)), 2).astype(np.float32)
    return {"boxes": np.concatenate([centers, sizes], -1), "scores": scores}


@sweep
@pytest.mark.parametrize(("inputs", "is_centered"), [("most,iou,least", 0), ("most,iou", 1)])
def test_suppression(inputs, is_centered):
    only = node("NonMaxSuppression", f"boxes,scores,{inputs}", center_point_box=is_centered)
    data, limits = detections(2, 3, 300), {"iou": np.float32([0.4]), "least": np.float32([0.3])}
    declared = {
        "boxes": (data["boxes"], ["b", "n", 4]),
        "scores": (data["scores"], ["b", "c", "n"]),
        "most": ints(0),
    }
    low = {**data, "scores": data["scores"] - 1}
    cases = [(data, 2**63 - 1), (data, 5), (data, 0), (low, 9), (detections(1, 1, 1), 3)]
    cases.append((detections(1, 2, 0), 3))
    feeds = ({**given, "most": ints(most)} for given, most in cases)
    compare(model_with([only], declared, **limits), *feeds)


def regions(count):
    corners = RANDOM.uniform(-4, 20, (count, 2))
    return np.float32(np.hstack([corners, corners + RANDOM.uniform(-1, 22, (count, 2))]))


@sweep
@pytest.mark.parametrize(("mode", "place"), [("avg", "half_pixel"), ("max", "output_half_pixel")])
def test_roi_align_takes_a_sample_for_each_pixel(mode, place):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    only = node("RoiAlign", "x,rois,at", mode=mode, coordinate_transformation_mode=place, **sizes)
    x, rois, at = floats(2, 3, 11, 13), regions(20), RANDOM.integers(0, 2, 20)
    model = model_with([only], {"x": x, "rois": (rois, ["n", 4]), "at": (at, ["n"])})
    compare(model, *({"x": x, "rois": rois[:n], "at": at[:n]} for n in (20, 0)))


@sweep
def test_max_roi_pool():
    rois = np.hstack([RANDOM.integers(0, 2, (20, 1)), np.round(regions(20))], dtype=np.float32)
    inputs = {"x": floats(2, 3, 11, 13), "rois": rois}
    compare_node("MaxRoiPool", inputs, pooled_shape=[2, 3], spatial_scale=0.5)


@sweep
def test_a_deformed_convolution():
    inputs = {
        "x": floats(2, 12, 7, 6),
        "w": floats(4, 6, 3, 2),
        "offsets": 2 * floats(2, 36, 4, 5),
        "bias": floats(4),
        "mask": floats(2, 18, 4, 5),
    }
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    compare_node("DeformConv", inputs, group=2, offset_group=3, **window)


@sweep
def test_determinants_pivot_and_may_be_zero():
    x = floats(4, 5, 5)
    x[0, 0, 0], x[1, :, 2] = 0, 0
    compare_node("Det", {"x": x})


@sweep
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_counts_of_ngrams(mode):
    pool = {
        "pool_int64s": [2, 0, 1, 2, 2, 2, 0, 1, 0, 1, 2],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [5, 0, 3, 1, 2, 4],
        "weights": [0.5, 1.0, 2.0, 3.0, 4.0, 5.0],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    compare_node(
        "TfIdfVectorizer", {"x": RANDOM.integers(0, 4, (3, 19))}, mode=mode, **pool, **lengths
    )


@sweep
@pytest.mark.parametrize("sizes", [(8, 16, 8192, 0, 4096), (80, 400, 16000, 20, 7600)])
def test_mel_weights(sizes):
    arrays = [*map(np.array, sizes[:3]), *(np.array(x, np.float32) for x in sizes[3:])]
    compare_node("MelWeightMatrix", dict(zip("abcde", arrays, strict=True)))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 26, reason="this onnx has no BitCast")
def test_a_bit_cast_keeps_the_bits_of_every_float16():
    nodes = [node("BitCast", "x", "half", to=10), node("BitCast", "half", to=5)]
    x = np.arange(2**16, dtype=np.uint16)
    compare(model_with(nodes, {"x": x}, opset=26), {"x": x})
