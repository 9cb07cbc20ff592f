"""Does the work of `hlod compile`, for one file or for many."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import hlod
from hlod.cli import outputs
from hlod.cli.compile_arguments import CompileArguments
from hlod.cli.compilers import Compiled, Compiler, open_compiler
from hlod.cli.session import REPORTED_ERRORS, ExitCode, Session, as_problem, exit_code, open_session, read_file
from hlod.cli.threads import map_unordered


class _Outcome(NamedTuple):
    file: str
    source: bytes
    result: Compiled | Exception


def compile_files(arguments: CompileArguments) -> None:
    with open_session(arguments.as_json) as session:
        if len(arguments.files) == 1 and not (arguments.output or "").endswith("/"):
            _compile_to_file(session, arguments)
        else:
            _compile_to_folder(session, arguments)


def _compile_to_file(session: Session, arguments: CompileArguments) -> None:
    (file,) = arguments.files
    path = outputs.binary_output(arguments.output or outputs.bundle_name(file), arguments.as_json)
    outputs.refuse_to_overwrite([file], [path])
    with open_compiler(arguments, session.progress) as compiler:
        compiled = compiler.compile(session.read(file))
    _save(session, compiled, path, arguments.as_json)
    if arguments.as_json:
        session.print_json(compiled.executable)


def _compile_to_folder(session: Session, arguments: CompileArguments) -> None:
    paths = outputs.bundle_paths(arguments.files, arguments.output or "")
    with open_compiler(arguments, progress=None) as compiler:
        os.makedirs(arguments.output or ".", exist_ok=True)
        results = _compile_all(session, compiler, paths, arguments.as_json)
    if arguments.as_json:
        session.print_json({"items": [_item(file, path, results[file]) for file, path in paths.items()]})
    if errors := [result for result in results.values() if isinstance(result, Exception)]:
        raise SystemExit(_overall_exit_code(errors))


def _compile_all(
    session: Session, compiler: Compiler, paths: Mapping[str, str], as_json: bool
) -> dict[str, dict[str, Any] | Exception]:
    """Saves each bundle as it comes, and returns each file's executable or error."""
    results: dict[str, dict[str, Any] | Exception] = {}
    session.show_progress(f"0 of {len(paths)} done", about="hlod")
    with closing(map_unordered(partial(_try_to_compile, compiler), paths, compiler.threads)) as outcomes:
        for file, source, result in outcomes:
            session.file_name, session.file_data = file, source
            try:
                if isinstance(result, Exception):
                    raise result
                _save(session, result, paths[file], as_json)
                results[file] = result.executable
            except REPORTED_ERRORS as error:
                is_general = _would_fail_every_file(error)
                if not as_json:  # the text of any error but the client's names its file
                    session.print_error(error, file if isinstance(error, hlod.Error) and not is_general else "hlod")
                if is_general:
                    return dict.fromkeys(paths, error) | results
                results[file] = error
            session.show_progress(f"{len(results)} of {len(paths)} done", about="hlod")
    return results


def _try_to_compile(compiler: Compiler, file: str) -> _Outcome:
    source = b""
    try:
        source = read_file(file)
        return _Outcome(file, source, compiler.compile(source))
    except REPORTED_ERRORS as error:
        return _Outcome(file, source, error)


def _save(session: Session, compiled: Compiled, path: str, as_json: bool) -> None:
    session.write(path, compiled.bundle)
    if not as_json:
        session.warn(compiled.warnings)
        session.print_status(f"{path}: {compiled.summary}")


def _would_fail_every_file(error: Exception) -> bool:
    if isinstance(error, hlod.Unreachable):  # a proxy may turn away just one file, for its size
        return not error._could_connect
    return isinstance(error, hlod.Unauthorized | ModuleNotFoundError)


def _item(file: str, path: str, result: dict[str, Any] | Exception) -> dict[str, Any]:
    if isinstance(result, Exception):
        return {"file": file, "error": as_problem(result)}
    return {"file": file, "output": path, "executable": result}


def _overall_exit_code(errors: Iterable[Exception]) -> int:
    """Returns the highest code, but the one that invites another try only if every failure has it."""
    codes = set(map(exit_code, errors))
    return max(codes - {ExitCode.UNAVAILABLE} or codes)
