"""Writes src/gpupool/catalog/aws.json from the EC2 data in the installed moto package."""

import gzip
import json
from collections import defaultdict
from importlib import resources
from importlib.metadata import version
from pathlib import Path

RESOURCES = resources.files("moto") / "ec2" / "resources"
TARGET = Path(__file__).parents[1] / "src" / "gpupool" / "catalog" / "aws.json"


def read(path):
    """One of moto's gzipped JSON files."""
    return json.loads(gzip.decompress(path.read_bytes()))


def hardware(described):
    """A machine type's row in aws.json, from EC2's description of it."""
    row = {
        "cpus": described["VCpuInfo"]["DefaultVCpus"],
        "memory_mib": described["MemoryInfo"]["SizeInMiB"],
        "usage": described["SupportedUsageClasses"],
        "arm": "x86_64" not in described["ProcessorInfo"]["SupportedArchitectures"],
        "nvme_gb": described.get("InstanceStorageInfo", {}).get("TotalSizeInGB"),
        "efa": described["NetworkInfo"].get("EfaInfo", {}).get("MaximumEfaInterfaces"),
    }
    for gpu in described.get("GpuInfo", {}).get("Gpus", []):
        row.update(card=gpu["Name"], gpus=gpu["Count"] or gpu["GpuPartitionSize"])
        row.update(gpu_mib=gpu["MemoryInfo"]["SizeInMiB"])
    return {key: value for key, value in row.items() if value}


def wanted(name, described):
    """Whether the catalog lists a type: it has NVIDIA GPUs, or is of the one family that serves CPU pools."""
    makers = [gpu["Manufacturer"] for gpu in described.get("GpuInfo", {}).get("Gpus", [])]
    return makers == ["NVIDIA"] or (name.startswith("m6i.") and name != "m6i.metal")


def files():
    """The text of the file to write, by its path."""
    zones = defaultdict(lambda: defaultdict(list))
    for path in (RESOURCES / "instance_type_offerings" / "availability-zone-id").iterdir():
        for offering in read(path):
            zones[offering["InstanceType"]][path.name.split(".")[0]].append(offering["Location"])
    lines = []
    for name, described in sorted(read(RESOURCES / "instance_types.json.gz").items()):
        if wanted(name, described) and zones[name]:
            sold = {region: " ".join(sorted(ids)) for region, ids in sorted(zones[name].items())}
            lines.append(f"{json.dumps(name)}: {json.dumps({**hardware(described), 'zones': sold})}")
    body = ",\n".join(lines)
    return {TARGET: f'{{"source": "moto {version("moto")}", "machines": {{\n{body}\n}}}}\n'}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
