"""The stage `graph` names each op as the stage hlo does, and gives it the kernels that the executable has."""

import json
import re

import pytest

import hlod_compiler
from hlod_compiler.options import Options
from hlod_ir.diagnostics import InvalidModule

# The sum is split into two kernels, whose instructions come from one line.
MODULE = """HloModule m
plus { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
yes { x = f32[8] parameter(0)  ROOT y = f32[8] sine(x) }
no { x = f32[8] parameter(0)  ROOT y = f32[8] cosine(x) }
ENTRY main {
  x = f32[4000000] parameter(0)
  v = f32[8] parameter(1)
  zero = f32[] constant(0)
  sum = f32[] reduce(x, zero), dimensions={0}, to_apply=plus
  positive = pred[] compare(sum, zero), direction=GT
  ROOT chosen = f32[8] conditional(positive, v, v), true_computation=yes, false_computation=no
}"""


@pytest.mark.parametrize("optimize", [True, False])
def test_each_launch_belongs_to_one_node(optimize):
    graph, hlo, gpu = (
        hlod_compiler.lower(MODULE, s, Options("sm_90", optimize=optimize)) for s in ("graph", "hlo", "gpu")
    )
    computations = {each["name"]: each["nodes"] for each in json.loads(graph)["computations"]}
    nodes = [node for each in computations.values() for node in each]
    launched = re.findall(r"gpu.launch_func @(\w+)", gpu)
    assert sorted(kernel for node in nodes for kernel in node["kernels"]) == sorted(launched)
    assert all(len(node["kernels"]) <= 1 and f" {node['name']} = " in hlo for node in nodes)
    for each in computations.values():
        assert {name for node in each for name in node["operands"]} <= {node["name"] for node in each}
    (choice,) = (node for node in computations["main"] if node["op"] == "conditional")
    branches = [computations[name][-1]["kernels"][0].partition("_")[0] for name in choice["calls"]]
    assert sorted(branches) == ["cosine", "sine"]


def test_lmhlo_has_no_graph():
    lmhlo = hlod_compiler.lower(MODULE, "lmhlo", Options("sm_90"))
    with pytest.raises(InvalidModule, match="ask for lmhlo or a later stage"):
        hlod_compiler.lower(lmhlo, "graph", Options("sm_90", language="lmhlo"))
