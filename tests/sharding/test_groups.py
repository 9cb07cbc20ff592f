"""What a collective's groups name, how they may be spelled, and what is refused."""

import numpy as np
import pytest

from hlod_compiler.hlo.meshes import compact_groups
from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import InvalidModule
from tests.support import compile_bundle, executable

ADD = "add { a = u32[] parameter(0)  b = u32[] parameter(1)  c = add(a, b) }"
IDS = """r = u32[] replica-id()  p = u32[] partition-id()  ten = u32[] constant(10)  tens = multiply(r, ten)
    id = add(tens, p)  x = u32[1] reshape(id)"""


def on_devices(header, line, count):
    """Each device starts with the number whose digits are its replica and its partition."""
    text = f"HloModule m{header}\n{ADD}\nENTRY main {{ {IDS}\n{line} }}"
    return [result.outputs[0].tolist() for result in executable(text).run_replicas([[]] * count)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y = u32[2] all-gather(x), dimensions={0}, replica_groups={{1,0}}", [[10, 0], [11, 1], [12, 2]] * 2),
        ("y = u32[6] all-gather(x), dimensions={0}, channel_id=1, replica_groups={{1,0}}", [[10, 11, 12, 0, 1, 2]] * 6),
        ("y = all-reduce(x), channel_id=1, replica_groups={{0},{1}}, to_apply=add", [[3]] * 3 + [[33]] * 3),
        (
            "y = all-reduce(x), channel_id=1, replica_groups={{0,5},{1,2,3,4}}, "
            "use_global_device_ids=true, to_apply=add",
            [[12], [24], [24], [24], [24], [12]],
        ),
        ("y = collective-permute(x), source_target_pairs={{1,0}}", [[10], [11], [12], [0], [0], [0]]),
        ("y = collective-permute(x), channel_id=1, source_target_pairs={{1,0}}", [[1], [0], [0], [11], [0], [0]]),
        (
            "w = u32[3] broadcast(id), dimensions={}  y = all-to-all(w), channel_id=1, dimensions={0}",
            [[0, 1, 2]] * 3 + [[10, 11, 12]] * 3,
        ),
        ("y = collective-broadcast(x), channel_id=1, replica_groups={{2,0,1}}", [[2]] * 3 + [[12]] * 3),
    ],
)
def test_groups_name_replicas_partitions_or_devices(line, expected):
    assert on_devices(", replica_count=2, num_partitions=3", line, 6) == expected


def test_a_channel_never_crosses_the_replicas_of_a_partitioned_module():
    line = "y = collective-permute(x), channel_id=1, source_target_pairs={{2,0}}"
    with pytest.raises(InvalidModule, match=r"names partitions up to 2, but the module has 2\. Without its channel_id"):
        on_devices(", replica_count=3, num_partitions=2", line, 6)


@pytest.mark.parametrize(
    ("line", "expected", "warning"),
    [
        ("y = collective-permute(x), channel_id=1, source_target_pairs={{1,0}}", [[10], [0]], "across the replicas"),
        ("y = collective-broadcast(x), channel_id=1, replica_groups={{1,0}}", [[10], [10]], "across the replicas"),
        ("y = (u32[1], u32[1]) all-to-all(x, x), channel_id=1", [[0], [0]], "across the replicas"),
        ("y = collective-broadcast(x), channel_id=1, replica_groups={}", [[0], [10]], "exchange nothing"),
    ],
)
def test_with_one_partition_a_channel_crosses_replicas_only_where_xla_would_refuse(line, expected, warning):
    assert on_devices(", replica_count=2", line, 2) == expected
    (found,) = parse(f"HloModule m, replica_count=2\nENTRY main {{ {IDS}\n{line} }}", Limits()).warnings
    assert warning in found.message


def test_a_partitioned_module_that_states_no_counts_has_no_warning_about_its_shardings():
    text = "x = u32[1] parameter(0), sharding={devices=[2]0,1}\ny = all-reduce(x), channel_id=1, to_apply=add"
    assert not parse(f"HloModule m\n{ADD}\nENTRY main {{ {text} }}", Limits()).warnings


def test_a_module_that_states_no_counts_has_a_partition_for_each_list_of_inputs():
    text = "p = u32[] partition-id()\ny = collective-permute(p), channel_id=1, source_target_pairs={{2,0},{1,2}}"
    assert [result.outputs[0] for result in executable(text).run_replicas([[]] * 3)] == [2, 0, 1]


def test_a_scheduled_module_is_partitioned_even_without_collectives():
    text = "HloModule m, num_partitions=2, is_scheduled=true\nx = f32[] parameter(0)"
    assert compile_bundle(text).manifest.devices == 2


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("mesh['a'=2,'b'=3] {'a'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['a'=2,'b'=3] {'b','a'}", [[0, 3, 1, 4, 2, 5]]),
        ("mesh['a'=1,'b'=2] {'a'}", [[0], [1]]),
        ("mesh['x'=8] {'x':(2)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['x'=8] {'x':(4)2,'x':(1)2}", [[0, 4, 1, 5], [2, 6, 3, 7]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,0,1,2) {'b'}", [[3, 0], [1, 2]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("[2,3]<=[3,2]T(1,0)", [[0, 2, 4], [1, 3, 5]]),
    ],
)
def test_compact_spellings(text, groups):
    assert [list(group) for group in compact_groups(text)] == groups
    count = np.size(groups)
    line = f"y = all-reduce(x), replica_groups={text}, channel_id=1, use_global_device_ids=true, to_apply=add"
    sums = {member: [sum(group)] for group in groups for member in group}
    assert on_devices(f", num_partitions={count}", line, count) == [sums[member] for member in range(count)]


@pytest.mark.parametrize(
    "groups",
    [
        "mesh['a'=2] {'b'}",
        "mesh['a'=4] {'a','a'}",
        "mesh['a'=4] {'a':(3)2}",
        "mesh['a'=4] {'a':(0)0}",
        "mesh['a'=0] {'a'}",
        "mesh['a'=999999999,'b'=999999999] {'a'}",
        "mesh['a'=2], device_ids=(1,1) {'a'}",
        "[2,2]<=[2,2]T(0,5)",
    ],
)
def test_malformed_groups_are_refused(groups):
    with pytest.raises(InvalidModule, match="cannot be read"):
        on_devices(", num_partitions=4", f"y = all-reduce(x), replica_groups={groups}, to_apply=add", 4)


MANUAL = r"""HloModule m, frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=2], device_ids=[1, 0]>}}
x = f32[4] parameter(0)
s = f32[2] custom-call(x), custom_call_target="xla.sdy.GlobalToLocalShape", frontend_attributes={
  xla.sdy.in_shardings="#sdy.sharding_per_value<[<@mesh, [{\"x\"}]>]>",xla.sdy.manual_axes="#sdy<manual_axes{\"x\"}>"}
ROOT y = f32[4] custom-call(s), custom_call_target="SPMDShardToFullShape", sharding={devices=[2]0,1}"""


def test_a_mesh_may_list_its_devices():
    assert executable(MANUAL).run([np.float32([1, 2, 3, 4])]).outputs[0].tolist() == [3, 4, 1, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<@mesh", "<@other", "has no @other"),
        (r"[{\"x\"}]", r"[{\"y\"}]", "no axis 'y'"),
        (r"[{\"x\"}]", r"[{\"x\"}, {}]", "2 dimensions does not fit"),
        ("x = f32[4]", "x = f32[5]", "does not divide"),
        ("s = f32[2]", "s = f32[4]", r"gives f32\[2\]"),
        ("xla.sdy.in_shardings", "other", "needs xla.sdy.in_shardings"),
        ("[2]0,1", "[4]0,1,2,3", "4 devices, and another 2"),
        (", sharding={devices=[2]0,1}", "", "needs a `sharding`"),
        ("HloModule m", "HloModule m, num_partitions=4", "asks for 4 devices, but its mesh has 2"),
        ('["x"=2], device_ids=[1, 0]', '["x"=2, "y"=4096]', "over the limit of 1024"),
    ],
)
def test_a_manual_computation_that_does_not_add_up_is_refused(old, new, message):
    with pytest.raises(InvalidModule, match=message):
        compile_bundle(MANUAL.replace(old, new))
