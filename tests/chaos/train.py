"""The jobs' script. Each rank writes checkpoints slowly, and then its result. It needs only the standard library.

A file is a line of JSON, a body, and the SHA-256 of both, so its content alone shows whether it is whole.
"""

import hashlib
import json
import os
import socket
import sys
import time
from pathlib import Path

STYLES = ("in-place", "new-names", "rename")
BODY_BYTES = 96 * 1024
BLOCKS = 8
BLOCK_SECONDS = 0.12
EPOCH_PAUSE_SECONDS = 0.5
KEPT_EPOCHS = 3


def file_content(header):
    content = json.dumps(header).encode() + b"\n" + os.urandom(BODY_BYTES)
    return content + hashlib.sha256(content).digest()


def read_header(path):
    """The header of a whole file. None if the file is cut short, or mixes two versions."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        return None
    return json.loads(content.partition(b"\n")[0])


def results_among(paths):
    """The job and the rank of each whole result."""
    headers = filter(None, map(read_header, paths))
    return {(header["job"], header["rank"]) for header in headers if header["kind"] == "result"}


def write_slowly(path, content):
    block = len(content) // BLOCKS + 1
    with open(path, "wb") as file:
        try:
            for start in range(0, len(content), block):
                file.write(content[start : start + block])
                file.flush()
                time.sleep(BLOCK_SECONDS)
        except OSError:
            # The disk is full. If the job closed this file and left it, nobody could tell it from a finished one.
            path.unlink()
            raise


def write_and_rename(path, content):
    draft = path.with_name(f"{path.name}.tmp")
    write_slowly(draft, content)
    draft.replace(path)


def save_checkpoint(output, style, header):
    rank, epoch = header["rank"], header["epoch"]
    content = file_content(header)
    if style == "in-place":
        write_slowly(output / f"last-{rank}.ckpt", content)
    elif style == "rename":
        write_and_rename(output / f"last-{rank}.ckpt", content)
    else:
        write_slowly(output / f"epoch-{epoch}-{rank}.ckpt", content)
        (output / f"epoch-{epoch - KEPT_EPOCHS}-{rank}.ckpt").unlink(missing_ok=True)


def main(host, port, style, long_ranks):
    """The first `long_ranks` ranks go on until the witness releases them. The others stop after one epoch."""
    output = Path(os.environ["GPUPOOL_OUTPUT_DIR"])
    rank = int(os.environ["RANK"])
    identity = {
        "job": os.environ["GPUPOOL_JOB_ID"],
        "attempt": int(os.environ["GPUPOOL_ATTEMPT"]),
        "node": os.environ["GPUPOOL_NODE"],
        "rank": rank,
    }
    witness = socket.create_connection((host, int(port))).makefile("rw")

    def tell(message):
        print(json.dumps(message), file=witness, flush=True)
        return json.loads(witness.readline())

    tell(identity)
    epoch = 0
    while True:
        epoch += 1
        save_checkpoint(output, style, {**identity, "kind": "checkpoint", "epoch": epoch})
        print("saved epoch", epoch, flush=True)
        released = tell("saved")
        if released or rank >= int(long_ranks):
            break
        time.sleep(EPOCH_PAUSE_SECONDS)
    # By rename, so that a retry never destroys the result of an earlier attempt.
    write_and_rename(output / f"result-{rank}.ckpt", file_content({**identity, "kind": "result", "epoch": epoch}))
    tell("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
