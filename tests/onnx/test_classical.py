"""The ops of `ai.onnx.ml` on numbers give ONNX Runtime's values."""

import numpy as np
import pytest

from stagec.errors import UnsupportedError
from tests.onnx.nodes import compare_node
from tests.onnx.quantized_models import RANDOM, floats

pytestmark = pytest.mark.sweep
MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def numbers(count):
    return floats(count).tolist()


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Scaler", {"offset": numbers(4), "scale": numbers(4)}),
        ("Binarizer", {"threshold": 1.0}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Imputer", {"imputed_value_floats": numbers(4), "replaced_value_float": 1.0}),
        ("FeatureVectorizer", {"inputdimensions": [6]}),
        ("OneHotEncoder", {"cats_int64s": [2, -1, 0]}),
        ("LabelEncoder", {"keys_floats": [2.0, -1.0], "values_int64s": [7, 8]}),
        *(
            ("LinearRegressor", {"coefficients": numbers(4 * n), "targets": n, "post_transform": x})
            for n, x in [(1, "LOGISTIC"), (3, "SOFTMAX_ZERO"), (3, "LOGISTIC")]
        ),
    ],
)
def test_ops_on_features(op, attributes):
    x = np.round(2 * floats(9, 4))
    x[0] = 0 if op == "Normalizer" else -1
    compare_node(f"ai.onnx.ml.{op}", {"x": x}, **attributes)


@pytest.mark.parametrize(
    ("rows", "labels", "transform"),
    [
        (3, [4, 9, 2], "SOFTMAX"),
        (2, [5, 3], "LOGISTIC"),
        (1, [5, 3], "NONE"),
        (1, [5, 3], "LOGISTIC"),
    ],
)
def test_a_linear_classifier(rows, labels, transform):
    model = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows)}
    compare_node(
        "ai.onnx.ml.LinearClassifier", {"x": floats(9, 4)}, "label,scores",
        classlabels_ints=labels, post_transform=transform, **model,
    )  # fmt: skip


def forest(role, targets, low=-0.3):
    """Three full trees of seven nodes, and one that is a single leaf."""
    trees, ids = [*np.repeat(range(3), 7).tolist(), 3], [*range(7)] * 3 + [0]
    is_leaf = [tree == 3 or i > 2 for tree, i in zip(trees, ids, strict=True)]
    entries = [
        (t, i, k) for t, i, leaf in zip(trees, ids, is_leaf, strict=True) if leaf for k in targets
    ]
    return {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": ["LEAF" if leaf else MODES[n % 6] for n, leaf in enumerate(is_leaf)],
        "nodes_featureids": RANDOM.integers(0, 4, 22).tolist(),
        "nodes_values": np.round(floats(22)).tolist(),
        "nodes_missing_value_tracks_true": RANDOM.integers(0, 2, 22).tolist(),
        "nodes_truenodeids": [
            0 if leaf else 2 * i + 1 for i, leaf in zip(ids, is_leaf, strict=True)
        ],
        "nodes_falsenodeids": [
            0 if leaf else 2 * i + 2 for i, leaf in zip(ids, is_leaf, strict=True)
        ],
        **dict(
            zip(
                (f"{role}_{x}" for x in ("treeids", "nodeids", "ids")),
                zip(*entries, strict=True),
                strict=True,
            )
        ),
        f"{role}_weights": RANDOM.uniform(low, 0.25, len(entries)).tolist(),
    }


def rows():
    x = np.round(floats(50, 4))
    return {"x": np.where(x == 2, np.nan, x)}


@pytest.mark.parametrize(
    ("aggregate", "targets", "transform"),
    [("SUM", 1, "LOGISTIC"), ("AVERAGE", 2, "PROBIT"), ("MIN", 2, "NONE"), ("MAX", 1, "NONE")],
)
def test_trees_that_regress(aggregate, targets, transform):
    compare_node(
        "ai.onnx.ml.TreeEnsembleRegressor", rows(), n_targets=targets, base_values=[0.4] * targets,
        aggregate_function=aggregate, post_transform=transform, **forest("target", range(targets)),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("labels", "scored", "low", "more"),
    [
        ([4, 9, 2], [0, 1, 2], -0.3, {"post_transform": "SOFTMAX", "base_values": numbers(3)}),
        ([0, 1], [0, 1], 0, {}),
        ([0, 1], [0, 1], -0.3, {"post_transform": "SOFTMAX"}),
        ([5, 3], [0], 0, {}),
        ([5, 3], [0], 0, {"post_transform": "LOGISTIC"}),
        ([5, 3], [0], -0.3, {}),
        ([5, 3], [0], -0.3, {"post_transform": "SOFTMAX"}),
        ([5, 3], [0], -0.3, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
)
def test_trees_that_classify(labels, scored, low, more):
    attributes = {"classlabels_int64s": labels, **forest("class", scored, low), **more}
    compare_node("ai.onnx.ml.TreeEnsembleClassifier", rows(), "label,scores", **attributes)


def test_labels_that_are_strings_are_refused():
    attributes = {"classlabels_strings": ["a", "b"], "coefficients": numbers(8)}
    with pytest.raises(UnsupportedError, match="needs numbers in classlabels_ints"):
        compare_node("ai.onnx.ml.LinearClassifier", rows(), "label,scores", **attributes)
