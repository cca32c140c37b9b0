"""Run the demo, the bench tests and the guard process on Windows Python under Wine.

    python scripts/run_under_wine.py DIRECTORY [--steps demo guard bench] [-- PYTEST ARGUMENTS]

It needs Wine 8 or later, micromamba, uv and MinGW (on Debian: wine, wine64, gcc-mingw-w64-x86-64-win32).
DIRECTORY receives conda-forge's Windows Python, the wheels and a Wine prefix, about 3 GB, and is reused.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TEST_PACKAGES = ["hypothesis", "pymeasure", "pytest", "pytest-timeout", "pytest-xdist", "qcodes"]
GUARD_TESTS = ["tests/bench/test_guard.py", "tests/bench/test_signals.py"]
# Wine 8 lacks this function, which every extension module that is written in Rust imports.
PRNG_SOURCE = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG length);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return SystemFunction036(data, (ULONG)size);
}
"""


def install_python(prefix: Path) -> None:
    if not (prefix / "python.exe").exists():
        options = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge"]
        command = ["micromamba", "create", "--yes", "--prefix", prefix, *options, "python=3.14"]
        subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)
    # Importing it crashes Wine; `platform` works without it.
    (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)
    if not (library := prefix / "bcryptprimitives.dll").exists():
        command = ["x86_64-w64-mingw32-gcc", "-shared", "-x", "c", "-", "-o", library, "-ladvapi32"]
        subprocess.run(command, input=PRNG_SOURCE, text=True, check=True)


def install_project(prefix: Path, test_directory: Path) -> None:
    """Install the wheel and its dependencies for Windows, and copy the files that the tests read."""
    platform = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.14"]
    options = ["--quiet", "--target", prefix / "Lib/site-packages", "--reinstall-package", "hwnoise"]
    subprocess.run(["uv", "pip", "install", *platform, *options, REPOSITORY, *TEST_PACKAGES], check=True)
    # Wine 8 lacks this function, which pyserial binds on import and uses only to convert an error code.
    source = (path := prefix / "Lib/site-packages/serial/tools/list_ports_windows.py").read_text()
    path.unlink()  # it may be a hard link into uv's cache
    path.write_text(source.replace("cfgmgr32.CM_MapCrToWin32Err", "lambda code, default: default"))
    shutil.rmtree(test_directory, ignore_errors=True)
    for name in ("docs", "drivers", "scripts", "tests"):
        shutil.copytree(
            REPOSITORY / name, test_directory / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(REPOSITORY / "pyproject.toml", test_directory)


def run_windows_python(directory: Path, arguments: list[str]) -> int:
    prefix = directory / "python"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {
        "WINEPREFIX": str(directory / "wine"),
        "WINEDEBUG": "-all",
        # Wine's own C runtime lacks the complex functions that NumPy calls.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=d",
        "WINEPATH": f"Z:{prefix};Z:{prefix / 'Library/bin'}".replace("/", "\\"),
    }
    if not (directory / "wine").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True)
    # Python cannot open Wine's handles of a terminal or a file as its standard streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["wine", prefix / "python.exe", "-u", *arguments]
    with subprocess.Popen(command, cwd=directory / "checkout", env=environment, **pipes) as process:
        process.stdin.close()
        while data := process.stdout.read1():
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
    return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", nargs="*", choices=["demo", "guard", "bench"])
    parser.add_argument("pytest_arguments", nargs="*")
    arguments = parser.parse_args()
    if missing_programs := [
        name for name in ("wine", "micromamba", "uv", "x86_64-w64-mingw32-gcc") if not shutil.which(name)
    ]:
        parser.error(f"install {', '.join(missing_programs)} first")
    directory = arguments.directory.resolve()
    install_python(directory / "python")
    install_project(directory / "python", directory / "checkout")
    pytest = ["-m", "pytest", "-n0", "-q", *arguments.pytest_arguments]
    commands = {
        "demo": ["-m", "hwnoise", "demo"],
        "guard": [*pytest, *GUARD_TESTS],
        "bench": [*pytest, "tests/bench", *(f"--ignore={path}" for path in GUARD_TESTS)],
    }
    exit_codes = {step: run_windows_python(directory, commands[step]) for step in arguments.steps or commands}
    for step, exit_code in exit_codes.items():
        print(f"{step}: {'passed' if exit_code == 0 else f'failed with exit code {exit_code}'}")
    return int(any(exit_codes.values()))


if __name__ == "__main__":
    sys.exit(main())
