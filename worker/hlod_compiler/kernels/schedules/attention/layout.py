"""Works out what a config of the GPU's attention asks of a block."""

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import shared_bytes_of
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.attention.skipping import TileList
from hlod_compiler.kernels.schedules.attention.staging import FRAGMENT, Tile
from hlod_compiler.kernels.schedules.config import WARP, Config
from hlod_compiler.kernels.schedules.grid import ceil_div
from hlod_targets import Target

# Of a thread's 255 registers, these may hold fragments. The rest are for addresses and the scores' arithmetic, of which
# a forward pass over whole tiles, with a scale and one mask, has the least.
_FRAGMENT_REGISTERS, _FRAGMENT_REGISTERS_IF_PLAIN = 160, 192


class Layout:
    """Holds a block's share of the work, its registers and its shared memory under one config."""

    def __init__(self, form: Form, config: Config, may_skip: bool = True) -> None:
        self.form, self.config, self.strips, self.columns = form, config, config.unroll, config.tile
        self.rows = config.threads // WARP * self.strips * FRAGMENT
        self.blocks = form.batch * ceil_div(form.rows, self.rows)
        self.tile_count = ceil_div(form.columns, self.columns)
        self.resident = {dot: Tile(dot.operands[0], self.rows, 1) for dot in form.sources}
        stages = min(2, self.tile_count)
        self.streamed = {dot: Tile(dot.operands[1], self.columns, stages) for dot in (*form.sources, *form.products)}
        self.tiles = list(dict.fromkeys([*self.resident.values(), *self.streamed.values()]))
        # With one tile of keys, self-attention's keys may be the very tile of its queries. It must be copied just once.
        self.fetched_in_turns = [tile for tile in self.tiles if tile not in self.resident.values()]
        is_masked = bool(form.conditions or form.usual_conditions)
        self.lists_tiles = may_skip and is_masked and 1 < self.tile_count <= TileList.MOST_TILES
        # A thread has a row in each half of a strip. The few queries of a decoding step are all in the upper one.
        self.halves = (0, FRAGMENT // 2) if form.rows > FRAGMENT // 2 else (0,)

        # Sixteen rows of f32 take half a register of each thread for each column, and halves take a quarter.
        widths = sum(self.streamed[dot].width for dot in form.products) + len(form.sources) * self.columns
        self.registers = self.strips * widths // 2
        resident = self.strips * sum(tile.width for tile in self.resident.values()) // 4
        self.holds_resident = self.registers + resident <= _FRAGMENT_REGISTERS

    def fits(self, target: Target) -> bool:
        form = self.form
        is_whole = form.rows % self.rows == form.columns % self.columns == 0
        is_plain = (
            is_whole and form.maximum and len(form.usual_conditions) < 2 and form.scale_where(form.usual_conditions)
        )
        registers = _FRAGMENT_REGISTERS_IF_PLAIN if is_plain and len(form.sinks) == 2 else _FRAGMENT_REGISTERS
        return self.registers <= registers and self.shared_bytes <= target.shared_bytes

    @property
    def shared_shapes(self) -> list[Shape]:
        listed = TileList.shapes(self.tile_count, self.config.threads) if self.lists_tiles else []
        return [*(tile.shape for tile in self.tiles), *listed]

    @property
    def shared_bytes(self) -> int:
        return shared_bytes_of(self.shared_shapes)
