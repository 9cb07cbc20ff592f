"""Tensors on the wire."""

import numpy as np
import pytest
import safetensors.numpy

from hlod_schemas.problems import Failure
from hlod_schemas.runs import TensorSet
from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import DTYPES, Tensor

WAYS = {
    "b64": lambda array: Tensor.model_validate_json(Tensor.from_array(array).model_dump_json()).to_array(),
    "values": lambda array: Tensor.model_validate_json(Tensor.from_array(array, "values").model_dump_json()).to_array(),
    "safetensors": lambda array: load_tensors(dump_tensors({"0": array})).arrays["0"],
}


@pytest.mark.parametrize("way", WAYS)
def test_every_type_and_shape_comes_back_as_it_went(way):
    for name, dtype in DTYPES.items():
        values = np.array([[1, 0, -1], [-2, 1, 0]]) * (1 + 2j if name[0] == "c" else 1)
        array = (2.0**values if name == "f8e8m0fnu" else values).astype(dtype)  # that type has only powers of two
        for sent in (array, array.T, array[:0], array[0, 2, ...]):
            back = WAYS[way](sent)
            assert (back.dtype, back.shape, back.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_numbers_that_json_lacks_are_strings():
    array = np.array([np.nan, np.inf, -np.inf, -0.0], np.float32)
    assert Tensor.from_array(array, "values").values == ["NaN", "Infinity", "-Infinity", -0.0]
    assert WAYS["values"](array).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "f32", "shape": [2], "b64": "AAAA"}, "takes 8 bytes, and there are 3"),
        ({"dtype": "f32", "shape": [2], "b64": "not base64"}, "not base64"),
        ({"dtype": "f32", "shape": [2, 2], "values": [[1, 2], [3]]}, "nested lists in the shape"),
        ({"dtype": "f32", "shape": [1], "values": ["one"]}, "must be numbers"),
        ({"dtype": "s8", "shape": [1], "values": [128]}, "from -128 to 127"),
        ({"dtype": "u32", "shape": [], "values": 1.5}, "whole numbers"),
        ({"dtype": "float32", "shape": [], "values": 1}, "must be one of pred"),
        ({"dtype": "f32", "shape": []}, "either b64 or values"),
    ],
)
def test_a_tensor_that_does_not_add_up_says_why(fields, message):
    with pytest.raises(ValueError, match=message):
        Tensor.model_validate(fields).to_array()


def test_files_are_those_of_the_safetensors_library():
    array = np.arange(6, dtype=np.float16).reshape(3, 2)
    np.testing.assert_array_equal(safetensors.numpy.load(dump_tensors({"0": array}))["0"], array)
    np.testing.assert_array_equal(load_tensors(safetensors.numpy.save({"0": array})).arrays["0"], array)


def test_a_files_tensors_are_ordered_by_number_and_not_by_spelling():
    named = {str(number): number for number in range(12)} | {"infeed.0": "fed"}
    assert TensorSet.from_named(dict(sorted(named.items())), "infeed") == TensorSet(list(range(12)), None, ["fed"])


@pytest.mark.parametrize(
    ("names", "message"),
    [(["weight"], "named by its position"), (["0", "2"], "'1' is missing"), (["0", "replica0.0"], "not both")],
)
def test_a_badly_named_tensor_is_refused(names, message):
    with pytest.raises(Failure, match=message):
        TensorSet.from_named(dict.fromkeys(names), "infeed")


def test_base64_may_be_broken_into_lines():
    assert Tensor(dtype="u8", shape=[6], b64="AQID\r\nBAUG\n").to_array().tolist() == [1, 2, 3, 4, 5, 6]
