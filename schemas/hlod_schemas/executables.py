"""Defines the requests to compile or lower a module, and the executable that comes back."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hlod_schemas.base import Digest, JobOptions, RequestModel, ResponseModel, is_absent
from hlod_schemas.estimates import Estimate
from hlod_schemas.plans import ConvolutionProblem, PlanProblem
from hlod_schemas.problems import Diagnostic
from hlod_schemas.sources import MAX_ENTRY_LENGTH, Language, canonical_sizes, source_of
from hlod_schemas.tensors import DType
from hlod_targets import DEFAULT_GPU, HOST, TARGETS

if TYPE_CHECKING:
    Target = str
else:
    Target = Literal[*TARGETS, "auto"]
Stage = Literal["hlo", "graph", "lmhlo", "gpu", "llvm", "ptx", "tfrt_gpu"]
# Text, since a query cannot hold a mapping. JSON and Python may give one all the same.
Sizes = Annotated[str, BeforeValidator(canonical_sizes)]


class CompileOptions(RequestModel):
    target: Target = Field(default="auto", description="`auto` is the workers' GPU or, with none, `host`")
    language: Language = Field(
        default="auto",
        exclude_if=lambda value: value == "auto",
        description="`auto` tells any but `lmhlo` from the source's bytes",
    )
    sizes: Sizes = Field(
        default="", exclude_if=lambda value: not value, description="The values of symbolic sizes, such as `b=8,n=128`"
    )
    entry: str | None = Field(
        default=None, max_length=MAX_ENTRY_LENGTH, description="The LMHLO or StableHLO function to compile"
    )
    optimize: bool = Field(default=True, description="`false` keeps only the passes that running needs")
    precision: Literal["default", "highest"] = Field(default="default", description="`highest` forbids TF32")
    elided_constants: Literal["refuse", "parameters"] = Field(
        default="refuse",
        exclude_if=lambda value: value == "refuse",  # so that releases without the option can still read the rest
        description="`parameters` makes each `constant({...})` one more parameter, after the module's own",
    )
    autotune: bool = Field(default=False, description="Tune now, and write the plans into the program")

    def resolved(self, gpu: Target | None, *, needs_gpu: bool = False) -> "CompileOptions":
        """Returns only the compile options, with the target `auto` decided. `gpu` is the target of the GPU at hand."""
        target = self.target if self.target != "auto" else gpu or (DEFAULT_GPU if needs_gpu else HOST)
        fields = {name: getattr(self, name) for name in CompileOptions.model_fields}
        return CompileOptions.model_validate(fields | {"target": target})


class LowerOptions(CompileOptions):
    stage: Stage = Field(description="Where the compiler stops")
    after: str | None = Field(
        default=None, max_length=64, exclude_if=is_absent, description="With the stage `hlo`, the last pass to run"
    )
    verify: bool = Field(default=True, description="`false` skips the shape checks")

    @property
    def needs_gpu(self) -> bool:
        return self.stage in ("gpu", "ptx")


class CompileRequest(JobOptions, CompileOptions):
    source: str = Field(description="The module's text")
    source_b64: str | None = Field(default=None, description="A binary source in base64, in place of `source`")

    @model_validator(mode="before")
    @classmethod
    def _take_either_source(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("source_b64") is None:
            return fields
        if fields.get("source"):
            raise ValueError("give either source or source_b64, not both")
        return fields | {"source": ""}

    def source_bytes(self) -> bytes:
        return source_of({"source": self.source, "source_b64": self.source_b64})


class LowerRequest(CompileRequest, LowerOptions):
    pass


class TensorType(ResponseModel):
    dtype: DType = Field(description="The element type, such as `f32`")
    shape: list[int] = Field(description="The size of each dimension")
    dynamic: list[int] = Field(
        default=[],
        exclude_if=lambda dimensions: not dimensions,
        description="The dimensions whose size is only a bound",
    )


class Parameter(TensorType):
    name: str | None = Field(
        default=None, exclude_if=is_absent, description="Where the source has one. Only a compile's answer has it"
    )


class Kernel(ResponseModel):
    name: str = Field(description="Its main op or its schedule, and a hash of its structure")
    registers: int = Field(description="Of each thread, as ptxas reports")
    shared_bytes: int = Field(description="The shared memory of each block")
    spill_bytes: int = Field(description="What did not fit in registers, as ptxas reports")


class Origin(ResponseModel):
    """The line of a caller's module that made a buffer. Only the answer of a compile has it."""

    line: int | None = Field(default=None, description="In the caller's text, from 1. Only a compile's answer has it")
    instruction: str | None = Field(default=None, description="The name of the instruction on that line")
    source: str | None = Field(default=None, description="`file:line` in the program that made the module")


class PeakBuffer(Origin):
    nbytes: int = Field(description="Its size")
    shape: str = Field(description="Its type, as HLO writes it")
    op: str = Field(description="The op, or the library call, that writes it")
    path: list[int] = Field(description="That op's place in the module's structure, which no renaming changes")


class Peak(ResponseModel):
    """The temporaries that are live at the moment when they take the most memory."""

    nbytes: int = Field(description="Their sizes, added up")
    count: int = Field(description="How many there are")
    largest: list[PeakBuffer] = Field(description="The largest of them, in that order")


class Executable(ResponseModel):
    id: Digest = Field(description="A hash of the module, the options and the compiler")
    name: str = Field(description="The module's name")
    target: Target = Field(description="What it was compiled for")
    cached: bool = Field(description="Whether it was in the store already")
    parameters: list[Parameter] = Field(description="The inputs that a run takes, with tuples flattened")
    results: list[TensorType] = Field(description="The outputs that a run gives, with tuples flattened")
    devices: int = Field(default=1, description="How many a run takes")
    kernels: list[Kernel] = Field(description="Its distinct kernels")
    launches: int = Field(description="How many kernel launches its program holds")
    library_calls: int = Field(description="How many calls of cuBLAS, cuDNN and the like its program holds")
    temp_bytes: int = Field(description="The memory that a run needs besides its parameters and results")
    convolutions: list[ConvolutionProblem] = Field(description="The convolutions among `problems`")
    timings_ms: dict[str, float] = Field(description="By stage, of the compile that built it")
    key: dict[str, str] = Field(description="The named parts that the id is a hash of. Compare two to explain a miss")
    options: CompileOptions = Field(description="What it was compiled with")
    compiler: str = Field(description="The fingerprint of the compiler that built it")
    host_features: list[str] = Field(description="What a CPU must have to run a `host` executable")
    problems: list[PlanProblem] = Field(
        default=[], description="All that a plan can be tuned for, convolutions included"
    )
    estimate: Estimate | None = Field(
        default=None, description="Of one run, from the target's figures; not a measurement"
    )
    peak: Peak | None = Field(default=None, description="Absent for LMHLO, whose buffers are already assigned")
    warnings: list[Diagnostic] = Field(default=[], description="Only a compile's answer has them")

    def source_notes(self) -> "SourceNotes":
        largest = self.peak.largest if self.peak else []
        origins, names = [Origin(**each.model_dump()) for each in largest], [each.name for each in self.parameters]
        return SourceNotes(warnings=self.warnings, origins=origins, names=names)

    def with_notes(self, notes: "SourceNotes") -> Self:
        peak = self.peak
        if peak and len(peak.largest) == len(notes.origins):
            pairs = zip(peak.largest, notes.origins, strict=True)
            peak = peak.model_copy(update={"largest": [each.model_copy(update=dict(origin)) for each, origin in pairs]})
        parameters = self.parameters
        if len(parameters) == len(notes.names):
            named = zip(parameters, notes.names, strict=True)
            parameters = [each.model_copy(update={"name": name}) for each, name in named]
        return self.model_copy(update={"parameters": parameters, "peak": peak, "warnings": notes.warnings})


class SourceNotes(ResponseModel):
    """The warnings, names and source lines that a compile found in one caller's text.

    Other texts give the same executable id, so these are not stored under the id.
    """

    warnings: list[Diagnostic] = []
    origins: list[Origin] = []  # of the peak's largest buffers
    names: list[str | None] = []  # of the parameters
