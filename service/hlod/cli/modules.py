"""Defines the commands `hlod compile`, `lower`, `run` and `inspect`."""

from typing import Annotated

import typer

import hlod
from hlod.cli import flags
from hlod.cli.compile_arguments import CompileArguments
from hlod.cli.outputs import binary_output, refuse_to_overwrite
from hlod.cli.session import STANDARD_STREAM, Session, UsageError, open_session

_BUNDLE_OR_FOLDER = "The bundle, where - is standard output. With several files, or a / at its end, their folder"
_ZIP_MAGIC = b"PK\x03\x04"


def compile_modules(
    context: typer.Context,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="The modules, gzipped or not. - is standard input")
    ],
    output: Annotated[str | None, flags.output(_BUNDLE_OR_FOLDER, "FILE's name, with .hlod")] = None,
    as_json: flags.Json = False,
    target: flags.Target = "auto",
    language: flags.Language = "auto",
    sizes: flags.Sizes = "",
    entry: flags.Entry = None,
    optimize: flags.Optimize = True,
    precision: flags.Precision = "default",
    elided_constants: flags.ElidedConstants = "refuse",
    autotune: flags.Autotune = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
    timeout: flags.Timeout = None,
    jobs: flags.Jobs = 8,
) -> None:
    """Compile modules to bundles."""
    from hlod.cli.compiling import compile_files

    compile_files(CompileArguments(files, flags.options(context), output, as_json, server, retries, timeout, jobs))


def lower(
    context: typer.Context,
    file: flags.ModuleFile,
    stage: Annotated[str, typer.Option(metavar="NAME", help="hlo, graph, lmhlo, gpu, llvm, ptx or tfrt_gpu")],
    output: Annotated[str, flags.output("Where the text goes", "standard output")] = STANDARD_STREAM,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="With --stage hlo, the last pass to run")] = None,
    verify: Annotated[bool, typer.Option(help="Check the shapes")] = True,
    as_json: flags.Json = False,
    target: flags.Target = "auto",
    language: flags.Language = "auto",
    sizes: flags.Sizes = "",
    entry: flags.Entry = None,
    optimize: flags.Optimize = True,
    precision: flags.Precision = "default",
    elided_constants: flags.ElidedConstants = "refuse",
    autotune: flags.Autotune = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
    timeout: flags.Timeout = None,
) -> None:
    """Print a module at one stage of its lowering."""
    with open_session(as_json) as session:
        refuse_to_overwrite([file], [output])
        client = session.client(server, retries, timeout)
        text = client.lower(session.read(file), stage, verify=verify, after=after, **flags.options(context))  # type: ignore[arg-type]
        if output != STANDARD_STREAM or not as_json:
            session.write(output, text.encode())
        if as_json:
            session.print_json({"stage": stage, "text": text})


def run(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE|BUNDLE", help="A module, or a bundle, which always runs here")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH|random", help="Safetensors, .npz, or .npy. Repeat it for several files"),
    ] = None,
    output: Annotated[str | None, flags.output("Write the results here, as safetensors")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run a GPU target's kernels on the CPU")] = False,
    repeat: Annotated[int, typer.Option(metavar="N", help="How many timed runs")] = 1,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel")] = False,
    as_json: flags.Json = False,
    target: flags.Target = "auto",
    language: flags.Language = "auto",
    sizes: flags.Sizes = "",
    entry: flags.Entry = None,
    optimize: flags.Optimize = True,
    precision: flags.Precision = "default",
    elided_constants: flags.ElidedConstants = "refuse",
    autotune: flags.Autotune = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
    timeout: flags.Timeout = None,
) -> None:
    """Run a module or a bundle, and print its results."""
    with open_session(as_json) as session:
        from hlod._client import with_emulation_target
        from hlod.cli import reports, tensor_files

        output = output and binary_output(output, as_json)
        refuse_to_overwrite([file], [output])
        is_random = inputs == ["random"]
        files = [] if is_random else inputs or []
        if [file, *files].count(STANDARD_STREAM) > 1:
            raise UsageError("standard input cannot hold both the module and its inputs")
        source, options = session.read(file), flags.options(context)
        arrays = tensor_files.read_inputs(files)
        if source.startswith(_ZIP_MAGIC):
            executable = _bundle_to_run(session, source, context)
        else:
            executable = session.client(server, retries, timeout).compile(
                source, **(with_emulation_target(options) if emulate else options)
            )
            session.warn(() if as_json else map(dict, executable.warnings))
        if not inputs and executable.parameters:
            raise UsageError(f"the program takes {reports.types(executable.parameters)}: pass --inputs FILE or random")
        given = tensor_files.run_fields(files, arrays, executable.parameters)
        if is_random:
            given["inputs"] = "random"
        result = executable.run(**given, emulate=emulate, repeat=repeat, profile=profile)
        if output:
            session.write(output, tensor_files.of_result(result))
        if as_json:
            session.print_json(reports.result_as_json(executable, result, with_tensors=not output))
            return
        session.print_status(f"{result.execute_ms:.3g} ms on {result.device}")
        reports.print_result(result, with_tensors=not output, to_stderr=output == STANDARD_STREAM)


def inspect(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE")],
    against: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="Show only where the two cache keys differ")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show a bundle's signature, estimate, kernels, tunable problems, largest temporaries and cache key."""
    with open_session(as_json) as session:
        from hlod.cli import reports

        executable = hlod.load(session.read(bundle))
        if against is None:
            session.print_json(executable.model_dump(mode="json")) if as_json else reports.print_executable(executable)
            return
        differences = reports.key_differences(executable, hlod.load(session.read(against)))
        session.print_json(differences) if as_json else reports.print_differences(differences, bundle, against)


def _bundle_to_run(session: Session, data: bytes, context: typer.Context) -> "hlod.Executable":
    executable = hlod.load(data)
    for name, value in flags.options(context).items():
        if value != getattr(executable.options, name):
            raise UsageError(f"--{name}: the bundle was compiled with {name}={getattr(executable.options, name)}")
    session.show_progress("run")
    return executable
