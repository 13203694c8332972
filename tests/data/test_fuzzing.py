"""Seeded mutations of valid files: each is read without losing a row, or refused with a message."""

import contextlib
import csv
import gzip
import io
import os
import random
import struct
from pathlib import Path

import pytest

from fbeta_tuner import InputError
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import load_dataset
from fbeta_tuner.data.readers.csv_manifest import read_manifest
from fbeta_tuner.data.source import ReadOptions
from tests.data.helpers import save_tree

CASE_COUNT = int(os.environ.get("FUZZ_CASE_COUNT", 120))
TOKENS = [
    *(bytes([value]) for value in b"\"',;|\t\n\r \\/.:-[]{}&*!#?%<>=0\x00\x0c\x1a\x81\xff"),
    *(text.encode() for text in ("\ufeff", "\xa0", "\u2028", "²", "1e999", ".nan", "9" * 5000)),
    *(b"null", b"<<: ", b"*a", b"&a ", b"!!binary ", b"\\ud800", b"\\U99999999", b"~x"),
]
CONFIG = b"""\
data: {source: "a.csv", target: [a, b], size: 28x32, test: 20%, groups: none}
objective: &a
  beta: 2
  average: binary
  min_recall: {cat: 0.9}
search: {seconds: 60, workers: auto, warm_start: old}
model: cnn
output: results/a
space:
  filters: [16, 24]
  learning_rate: {min: 1e-3, max: 2e-2, log: true, default: 5e-3}
  momentum: {min: 0.8, max: 0.95, step: 0.05, when: {optimizer: sgd}}
"""


def iterate_mutations(content, protected_count=0):
    rng = random.Random(0)
    for _ in range(CASE_COUNT):
        mutated = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(protected_count, len(mutated))
            mutated[start : start + rng.choice([0, 0, 1, 4])] = rng.choice([*TOKENS, b"", b""])
        yield bytes(mutated)


@pytest.mark.parametrize("separator", [None, "|"])
def test_mutated_manifest_is_read_or_refused(separator):
    save_tree("a", root=".", count=6)
    rows = (
        f'a/{i}.png,{"xy"[i % 2]},p{i // 2},{"train" if i < 4 else "test"},"1,2"\n'
        for i in range(6)
    )
    content = "".join(["path,label,group,split,notes\n", *rows]).encode()
    for mutated in iterate_mutations(content):
        Path("m.csv").write_bytes(mutated)
        with contextlib.suppress(InputError):
            load_dataset(DataConfig(source="m.csv", label_separator=separator))


def test_mutated_manifest_loses_no_row():
    rows = [f"photo{i}.png,cat,note {i}\n".encode() for i in range(8)]
    header, read_count = b"path,label,notes\n", 0
    for mutated in iterate_mutations(b"".join([header, *rows]), len(header)):
        Path("m.csv").write_bytes(mutated)
        with contextlib.suppress(InputError):
            names = {
                path.name
                for path in read_manifest(Path("m.csv"), ReadOptions()).partitions[0].inputs
            }
            assert names >= {f"photo{i}.png" for i in range(8) if b"\n" + rows[i] in mutated}, (
                mutated
            )
            read_count += 1
    assert read_count > CASE_COUNT / 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_dialects_give_the_same_rows(encoding, delimiter):
    labels = ["café|big dog", "", 'a "b"; c,d']
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
        writer.writerows([("Label", "FILE NAME"), *zip(labels, "abc", strict=True)])
        Path("m.csv").write_bytes(text.getvalue().encode(encoding))
        partition = read_manifest(Path("m.csv"), ReadOptions(label_separator="|")).partitions[0]
        assert partition.labels.tolist() == labels
        assert [path.name for path in partition.inputs] == list("abc")


def test_mutated_config_is_read_or_refused():
    for mutated in iterate_mutations(CONFIG):
        Path("tune.yaml").write_bytes(mutated)
        with contextlib.suppress(InputError):
            load_config("tune.yaml")


@pytest.mark.parametrize("name", ["images-idx3-ubyte", "labels-idx1-ubyte", "labels-idx1-ubyte.gz"])
def test_mutated_idx_file_is_read_whole_or_refused(name):
    files = {
        "images-idx3-ubyte": struct.pack(">4I", 0x803, 4, 2, 2) + bytes(range(16)),
        "labels-idx1-ubyte": struct.pack(">2I", 0x801, 4) + bytes([0, 1, 0, 1]),
    }
    content = files.pop(name.removesuffix(".gz"))
    for other_name, other_content in files.items():
        Path(f"train-{other_name}").write_bytes(other_content)
    for mutated in iterate_mutations(gzip.compress(content, mtime=0) if ".gz" in name else content):
        Path(f"train-{name}").write_bytes(mutated)
        with contextlib.suppress(InputError):
            assert load_dataset(DataConfig(source=".")).inputs.shape == (4, 2, 2, 1)
