"""The MLIR dialects cannot import the table of HLO's ops, so these tests hold the two together."""

from hlod_compiler.hlo.ops import ELEMENTWISE, OPS
from hlod_compiler.hlo.rules import checks
from hlod_compiler.lowering.mhlo_attributes import NAMES
from hlod_ir.dialects import FORMS, mhlo


def test_mhlo_has_exactly_the_ops_that_a_kernel_can_hold():
    in_kernels = {f"mhlo.{name}" for name in NAMES.values()}
    assert set(mhlo.FORMS) - {"mhlo.return"} == in_kernels


def test_both_put_an_op_in_the_same_family():
    assert set(mhlo.ELEMENTWISE) == {NAMES[opcode] for opcode in ELEMENTWISE}
    movement = {NAMES[opcode] for opcode, op in OPS.items() if op.family == "movement"}
    assert set(mhlo.MOVEMENT) == movement - {"constant"}


def test_a_type_is_written_once_only_where_operands_and_result_share_it():
    assert set(mhlo._SAME_TYPE.split()) == {NAMES[opcode] for opcode in ELEMENTWISE if OPS[opcode].rule is checks.same}


def test_an_op_has_a_region_for_each_computation_that_it_calls():
    for opcode, name in NAMES.items():
        forms = [FORMS[spelled] for spelled in (f"mhlo.{name}", f"lmhlo.{name}") if spelled in FORMS]
        assert {form.regions for form in forms} == {len(OPS[opcode].callee_attrs)}, opcode


def test_every_collective_has_an_effect_however_it_is_spelled():
    collectives = [opcode for opcode, op in OPS.items() if {"replica_groups", "source_target_pairs"} & set(op.attrs)]
    assert len(collectives) > 10 and [opcode for opcode in collectives if not OPS[opcode].has_effect] == []
