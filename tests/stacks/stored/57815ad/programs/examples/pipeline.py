"""Each step of a pipeline on machines of its own. GPUPOOL_CLOUD=local rehearses it for nothing."""

import gpupool as gp

small = gp.Compute(cloud="gcp", cpus=4, regions=["ams"])
large = gp.Compute(cloud="gcp", gpu_kind="a100-80gb", gpus=1, memory_mb=163840, num_replicas=3, regions=["ams", "iad"])


@gp.function(compute=small)
def prepare(text):
    return text.split()


@gp.function(compute=large)
def embed(word):
    return len(word)


if __name__ == "__main__":
    print(embed.map(prepare("one pool for each step")))
