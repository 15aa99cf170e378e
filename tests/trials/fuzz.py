"""`python -m tests.trials.fuzz READER FOLDER [libFuzzer's options]`: atheris on one reader.

An input that fails is left in FOLDER.
"""

import logging
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gridsight", "multipart", "yaml"]):
    from gridsight.core.errors import GridsightError
    from tests.trials.readers import READERS, WORDS


def main(name, folder, *options):
    reader, corpus, files = READERS[name], Path(folder, "corpus"), Path(folder, "files")
    corpus.mkdir(parents=True, exist_ok=True)
    files.mkdir(exist_ok=True)
    for number, seed in enumerate(reader.seeds):
        (corpus / str(number)).write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS if 0 < len(word) <= 64)
    Path(folder, "words").write_text("".join(f'"{word}"\n' for word in words))

    def attempt(data):
        with suppress(GridsightError):
            reader.read(data, files)

    logging.disable()
    limits = ["-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={folder}/", f"-dict={folder}/words"]
    atheris.Setup([name, str(corpus), *limits, *options], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
