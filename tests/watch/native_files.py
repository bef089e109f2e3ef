"""Reads and writes a file through each of twelve libraries and programs that do not use Python's `open`."""

import os
import sqlite3
import subprocess
import sys

import cv2
import duckdb
import h5py
import lmdb
import numpy
import polars
import pyarrow.parquet
import safetensors.numpy
import soundfile
import tokenizers

FILES = [
    "arrow.parquet", "cat.txt", "duck.csv", "image.png", "lmdb/data.mdb", "polars.parquet", "shell.txt", "sound.wav",
    "sqlite.db", "table.h5", "tokenizer.json", "weights.safetensors",
]  # fmt: skip


def write(folder):
    os.makedirs(folder)
    pyarrow.parquet.write_table(pyarrow.table({"x": [1]}), f"{folder}/arrow.parquet")
    polars.DataFrame({"x": [1]}).write_parquet(f"{folder}/polars.parquet")
    duckdb.connect().execute(f"copy (select 1 as x) to '{folder}/duck.csv'")
    with h5py.File(f"{folder}/table.h5", "w") as file:
        file["x"] = [1]
    safetensors.numpy.save_file({"x": numpy.ones(1)}, f"{folder}/weights.safetensors")
    cv2.imwrite(f"{folder}/image.png", numpy.zeros((2, 2), "uint8"))
    soundfile.write(f"{folder}/sound.wav", numpy.zeros(4), 8000)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")
    with lmdb.open(f"{folder}/lmdb") as database, database.begin(write=True) as transaction:
        transaction.put(b"x", b"1")
    sqlite3.connect(f"{folder}/sqlite.db").execute("create table rows as select 1").connection.close()
    subprocess.run(f"echo 1 | tee {folder}/cat.txt > {folder}/shell.txt", shell=True, check=True)


def read(folder):
    pyarrow.parquet.read_table(f"{folder}/arrow.parquet")
    polars.read_parquet(f"{folder}/polars.parquet")
    duckdb.connect().execute(f"select * from '{folder}/duck.csv'").fetchall()
    h5py.File(f"{folder}/table.h5").close()
    safetensors.numpy.load_file(f"{folder}/weights.safetensors")
    assert cv2.imread(f"{folder}/image.png") is not None
    soundfile.read(f"{folder}/sound.wav")
    tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    with lmdb.open(f"{folder}/lmdb") as database, database.begin() as transaction:
        assert transaction.get(b"x") == b"1"
    sqlite3.connect(f"file:{folder}/sqlite.db", uri=True).execute("select * from rows").fetchall()
    subprocess.run(f"cat {folder}/cat.txt; read line < {folder}/shell.txt", shell=True, check=True)


class OneRow:
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 1

    def __getitem__(self, index):
        read(f"in/{self.name}")
        write(f"out/{self.name}")
        return 0


if __name__ == "__main__":
    if sys.argv[1:] == ["prepare"]:
        write("in/main")
        sys.exit()
    # The fork comes first, as polars cannot be used in a child of a process that has used it.
    for method in sys.argv[1:]:
        from torch.utils.data import DataLoader

        list(DataLoader(OneRow(method), num_workers=1, multiprocessing_context=method))
    OneRow("main")[0]
