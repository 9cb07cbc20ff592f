"""Chooses the parameters and results of which each device has only a shard, and gives the entry their shapes."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Module, Shardings, postorder
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.passes.partition.propagation import SPLIT, Shards, join, split
from hlod_compiler.passes.rewrite import rewrite
from hlod_ir.diagnostics import NOWHERE
from hlod_runtime.bundle import Sharding


def shard_signature(module: Module, shards: Shards) -> None:
    entry, existing = module.entry, shards.existing_shardings(module.entry)
    wholes = build.leaves(entry.root)
    results = [existing.get(x) for x in wholes]
    _return(entry, [shards.of(x, sharding) if sharding else x for x, sharding in zip(wholes, results, strict=True)])
    parameters = _shard_parameters(entry)
    declared = tuple_of(module.parameter_shapes)
    _match_donated(module, list(declared.leaves()), parameters, results)
    devices = module.replicas or 1
    module.shardings = Shardings(_stated(declared, parameters, devices), _stated(module.result_shape, results, devices))
    module.parameter_shapes = _of_shards(declared, parameters).elements
    module.result_shape = _of_shards(module.result_shape, results)


def _shard_parameters(entry: Computation) -> list[Sharding | None]:
    """Shards each parameter that is only ever split, and in one way. It returns each leaf's sharding."""
    users = entry.users()
    chosen: dict[Instruction, Sharding] = {}
    for parameter in entry.parameters:
        ways = {user.attrs["sharding"] if user.opcode == SPLIT else None for user in users[parameter]}
        if len(ways) == 1 and parameter is not entry.root and (sharding := ways.pop()):
            chosen[parameter] = sharding
            parameter.shape = _of_shards(parameter.shape, [sharding])
    rewrite(entry, {user: parameter for parameter in chosen for user in users[parameter]}.get)
    return [chosen.get(parameter) for parameter in entry.parameters for _ in parameter.shape.leaves()]


def _match_donated(
    module: Module, shapes: Sequence[Shape], parameters: Sequence[Sharding | None], results: list[Sharding | None]
) -> None:
    """Shards a result as the parameter whose buffer it takes."""
    arrays, declared = build.leaves(module.entry.root), list(module.result_shape.leaves())
    for result, parameter in list(module.aliases.items()):
        wanted = parameters[parameter]
        if wanted and declared[result].dims != shapes[parameter].dims:
            del module.aliases[result]
        elif results[result] != wanted:
            arrays[result], results[result] = split(join(arrays[result], results[result]), wanted), wanted
    _return(module.entry, arrays)


def _return(entry: Computation, arrays: Sequence[Instruction]) -> None:
    location, entry.root = entry.root.location, build.assemble(entry.root.shape, arrays)
    for op in postorder([entry.root]):
        if op.location is NOWHERE:
            op.location = location


def _of_shards(shape: Shape, shardings: Sequence[Sharding | None]) -> Shape:
    remaining = iter(shardings)

    def of_shard(leaf: Shape) -> Shape:
        sharding = next(remaining)
        return leaf._replace(dims=sharding.shard_shape(leaf.dims)) if sharding else leaf

    return shape.map_leaves(of_shard)


def _stated(shape: Shape, shardings: Sequence[Sharding | None], devices: int) -> tuple[Sharding, ...]:
    """Returns a sharding for each array, even one that every device has in whole. Tokens are left out."""
    alone = tuple((device,) for device in range(devices))
    pairs = zip(shape.leaves(), shardings, strict=True)
    return tuple(sharding or Sharding((1,) * leaf.rank, alone) for leaf, sharding in pairs if leaf.is_array)
