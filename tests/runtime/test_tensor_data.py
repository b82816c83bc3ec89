"""`Tensor` has each method that its low module states."""

import ast
import inspect

import nkern as nk
from nkern.runtime import tensor_data


def test_each_stated_method_is_supplied_with_the_same_parameters():
    (definition,) = ast.parse(inspect.getsource(tensor_data.Tensor)).body
    (block,) = (node for node in definition.body if isinstance(node, ast.If))
    stated = [node for node in block.body if isinstance(node, ast.FunctionDef)]
    assert len(stated) > 30
    for node in stated:
        supplied = getattr(nk.Tensor, node.name)
        if node.decorator_list:
            assert isinstance(supplied, property)
        else:
            parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            assert set(inspect.signature(supplied).parameters) == parameters, node.name
