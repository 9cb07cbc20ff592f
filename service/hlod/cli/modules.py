"""Defines the commands `hlod compile`, `lower`, `run` and `inspect`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hlod
from hlod.cli import flags
from hlod.cli.session import STANDARD_STREAM, Session, UsageError, open_session

if TYPE_CHECKING:
    from hlod._client import Options

_ZIP_MAGIC = b"PK\x03\x04"


def _output(meaning: str, default: str | bool = False) -> Any:
    return typer.Option("--output", "-o", metavar="PATH", help=meaning, show_default=default)


def compile_module(
    context: typer.Context,
    file: flags.ModuleFile,
    output: Annotated[str | None, _output("The bundle. - is standard output", "FILE's name, with .hlod")] = None,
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
    """Compile a module to a bundle."""
    with open_session(as_json) as session:
        from hlod.cli import reports

        output = _binary_output(output or _bundle_name(file), as_json)
        _refuse_to_overwrite(file, output)
        executable = session.client(server, retries, timeout).compile(session.read(file), **_options(context))
        session.write(output, executable._bundle_with_notes())
        if as_json:
            session.print_json(executable.model_dump(mode="json"))
        else:
            session.warn(executable.warnings)
            session.print_status(f"{output}: {reports.summary(executable)}")


def lower(
    context: typer.Context,
    file: flags.ModuleFile,
    stage: Annotated[str, typer.Option(metavar="NAME", help="hlo, graph, lmhlo, gpu, llvm, ptx or tfrt_gpu")],
    output: Annotated[str, _output("Where the text goes", "standard output")] = STANDARD_STREAM,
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
        _refuse_to_overwrite(file, output)
        client = session.client(server, retries, timeout)
        text = client.lower(session.read(file), stage, verify=verify, after=after, **_options(context))  # type: ignore[arg-type]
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
    output: Annotated[str | None, _output("Write the results here, as safetensors")] = None,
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

        output = output and _binary_output(output, as_json)
        _refuse_to_overwrite(file, output)
        is_random = inputs == ["random"]
        files = [] if is_random else inputs or []
        if [file, *files].count(STANDARD_STREAM) > 1:
            raise UsageError("standard input cannot hold both the module and its inputs")
        source, options = session.read(file), _options(context)
        arrays = tensor_files.read_inputs(files)
        if source.startswith(_ZIP_MAGIC):
            executable = _bundle_to_run(session, source, context)
        else:
            executable = session.client(server, retries, timeout).compile(
                source, **(with_emulation_target(options) if emulate else options)
            )
            session.warn(() if as_json else executable.warnings)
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


def _options(context: typer.Context) -> "Options":
    from hlod._client import Options

    options: Any = {name: context.params[name] for name in Options.__annotations__}
    return options  # type: ignore[no-any-return]


def _bundle_to_run(session: Session, data: bytes, context: typer.Context) -> "hlod.Executable":
    executable, defaults = hlod.load(data), {each.name: each.default for each in context.command.params}
    for name, value in _options(context).items():
        if value not in (defaults[name], getattr(executable.options, name)):
            raise UsageError(f"--{name}: the bundle was compiled with {name}={getattr(executable.options, name)}")
    session.show_progress("run")
    return executable


def _bundle_name(file: str) -> str:
    if file == STANDARD_STREAM:
        raise UsageError("name the bundle with -o")
    return Path(file.removesuffix(".gz")).stem + ".hlod"


def _refuse_to_overwrite(file: str, output: str | None) -> None:
    if output and STANDARD_STREAM not in (file, output) and os.path.realpath(file) == os.path.realpath(output):
        raise UsageError(f"the output would replace {file}; name another with -o")


def _binary_output(output: str, as_json: bool) -> str:
    if output == STANDARD_STREAM and (as_json or sys.stdout.isatty()):
        raise UsageError("-o - writes binary data, which cannot go to a terminal, or along with --json")
    return output
