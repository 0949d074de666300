"""Coverage-guided fuzzing with atheris: run.py [SECONDS] [TARGET...]

Each target runs for SECONDS in a process of its own, from its seeds, with a corpus that is then thrown away.
A finding is an exception, an input that takes over 10 seconds, or the use of over 2 GiB.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

DEFAULT_SECONDS = 30
# The libraries are instrumented too, since an input has to get past their parsers to reach our code.
INSTRUMENTED = ("sandbox_first_proxy", "sandbox", "h2", "wsproto", "mitmproxy.net", "mitmproxy.dns")
INSTRUMENTED += ("mitmproxy.contrib.kaitaistruct", "mitmproxy.io.tnetstring")
# Words that mutation would rarely spell, as a libFuzzer dictionary.
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"HTTP/1.0", b"HEAD", b"CONNECT ", b"chunked", b"gzip", b"close"),
    *(b"content-length", b"transfer-encoding", b"content-encoding", b"connection", b"host", b"upgrade"),
    *(
        b"101",
        b"204",
        b"304",
        b"/admin/",
        b"/../",
        b"%2e",
        b"%2f",
        b"%25",
        b"xn--",
        b"-1:",
        b"1e999",
        b"null",
    ),
]


def fuzz(name: str, arguments: list[str]) -> None:
    import atheris
    from fuzz.targets import TARGETS

    for module in [module for key, module in sys.modules.items() if key.startswith(INSTRUMENTED)]:
        for value in list(vars(module).values()):
            for member in list(vars(value).values()) if isinstance(value, type) else [value]:
                function = getattr(member, "__wrapped__", getattr(member, "fget", member))
                if hasattr(function, "__code__") and function.__module__ == module.__name__:
                    atheris.instrument_func(function)
    atheris.Setup([sys.argv[0], *arguments], TARGETS[name].check)
    atheris.Fuzz()


def run_target(name: str, seeds: list[bytes], seconds: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="sandbox-fuzz-") as scratch:
        corpus, finding = Path(scratch, "corpus"), Path(scratch, "finding")
        corpus.mkdir()
        for number, data in enumerate(seeds):
            (corpus / str(number)).write_bytes(data)
        words = Path(scratch, "words")
        words.write_text("".join('"\\x' + word.hex(" ").replace(" ", "\\x") + '"\n' for word in WORDS))
        options = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=10", "-print_final_stats=1"]
        options += [f"-dict={words}", f"-exact_artifact_path={finding}"]
        done = subprocess.run(
            [sys.executable, __file__, "--child", name, *options, corpus],
            env=os.environ | {"HOME": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        executions, edges = (
            int(["0", *re.findall(pattern, done.stdout)][-1])
            for pattern in (r"number_of_executed_units: (\d+)", r" cov: (\d+)")
        )
        verdict = "FAILED" if done.returncode else "ok"
        print(f"{name:20} {executions:>9,} executions {edges:>5} edges  {verdict}", flush=True)
        if done.returncode:
            lines = [line for line in done.stdout.splitlines() if not re.match(r"#\d|INFO:|stat::", line)]
            print(*lines[-60:], sep="\n")
            print(
                f"input: {finding.read_bytes()!r}" if finding.exists() else "no input was saved", flush=True
            )
        return not done.returncode


def main(words: list[str]) -> int:
    from fuzz.targets import TARGETS

    seconds = int(words.pop(0)) if words and words[0].isdigit() else DEFAULT_SECONDS
    if unknown := [word for word in words if word not in TARGETS]:
        print(f"there is no target {unknown[0]}; choose from:", *TARGETS, file=sys.stderr)
        return 2
    # To libFuzzer, 0 seconds means no limit.
    passed = [run_target(name, TARGETS[name].seeds, max(seconds, 1)) for name in words or TARGETS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        fuzz(sys.argv[2], sys.argv[3:])
    else:
        sys.exit(main(sys.argv[1:]))
