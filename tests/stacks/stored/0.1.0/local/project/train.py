import os
import pathlib
import sys
import time

rank, attempt = os.environ["RANK"], os.environ["GPUPOOL_ATTEMPT"]
print(f"rank {rank}, attempt {attempt}", flush=True)
if sys.argv[1] == "wait" and attempt == "1":
    time.sleep(600)
pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"], f"rank-{rank}.txt").write_text(f"attempt {attempt}")
