"""Which drivers, CUDA releases, cards and builds of torch work together."""

from __future__ import annotations

from gpupool.catalog import cuda
from gpupool.catalog.gpus import capability as capability_of
from gpupool.catalog.machine import Machine
from gpupool.images.recipe import NodeGpus, image_recipe, remarks_on
from gpupool.spec import ImageSpec, PoolSpec
from gpupool.spec.model import BadField


def driver_to_install(image: ImageSpec | None, gpu: str | None, own_image: bool) -> str | None:
    """Choose the driver that a node installs. None leaves that of the machine image."""
    if image and image.driver:
        return image.driver
    # The vendors' images cannot drive cards older than a T4.
    too_old = (capability_of(gpu) or 99) < cuda.FIRST_OPEN_CAPABILITY
    return str(cuda.LAST_PROPRIETARY_DRIVER) if too_old and not own_image else None


def boots_plain_ubuntu(image: ImageSpec | None, machine: Machine) -> bool:
    """Whether a node starts from an image with no driver, because it needs none or installs its own."""
    return not machine.gpus or bool(driver_to_install(image, machine.gpu, False))


def _oldest_driver(capability: float) -> int:
    if capability == 10.3:
        return 580
    return 570 if capability >= 10 else 525


def _check_driver(driver: int, gpu: str | None) -> str | None:
    capability = capability_of(gpu) or 8
    if capability < cuda.FIRST_OPEN_CAPABILITY and driver > cuda.LAST_PROPRIETARY_DRIVER:
        return f"driver {driver} has dropped the {gpu}. Use driver {cuda.LAST_PROPRIETARY_DRIVER}"
    least = _oldest_driver(capability)
    if driver < least:
        return f"driver {driver} is too old for the {gpu or 'packages that are offered'}. Use {least} or later"
    return None


def _check_cuda(image: ImageSpec, gpu: str | None, driver: int | None) -> str | None:
    if image.cuda is None:
        return None
    version = image.cuda.version
    release = cuda.number(version)
    if reason := cuda.misfit(version, capability_of(gpu), driver):
        fitting = [each for each in cuda.PAIRED_DRIVERS if not cuda.misfit(each, capability_of(gpu), driver)]
        nearest = min(fitting, key=lambda each: abs(float(each) - float(version)), default=None)
        return f"CUDA {version} cannot work on {gpu or 'this node'}: {reason}. Use CUDA {nearest}"
    if image.release == "24.04" and release < cuda.FIRST_ON_2404:
        return f"NVIDIA has no CUDA {version} for Ubuntu 24.04. Use `ubuntu: '22.04'`, or CUDA 12.5 or later"
    if image.cuda.cudnn == 8 and (image.release == "24.04" or release >= (13, 0)):
        return "cuDNN 8 exists only for Ubuntu 22.04 and CUDA 12 or older. Use those, or `cudnn: 9`"
    return None


def check_image(image: ImageSpec | None, gpu: str | None, pool: PoolSpec | None) -> list[str]:
    """Refuse an image that cannot work, and return notes on what is doubtful. `pool` is given for cloud VMs."""
    if image is None:
        return []
    own_image = bool(pool and pool.machine_image)
    chosen = driver_to_install(image, gpu, own_image) if pool else image.driver
    driver = cuda.VENDOR_DRIVER if pool and not own_image else None
    problem = None
    if chosen:
        driver = int(chosen[:3])
        problem = _check_driver(driver, gpu)
    problem = problem or _check_cuda(image, gpu, driver)
    if problem:
        raise BadField(problem, "image")
    try:
        notes = remarks_on(image)
    except ValueError as error:
        raise BadField(str(error), "image") from None
    try:
        image_recipe(image, NodeGpus(bool(gpu), capability_of(gpu), driver))
    except ValueError as error:
        raise BadField(f"on {gpu or 'this node'}, {error}", "image") from None
    return notes + _notes_on_versions(image, driver)


def _notes_on_versions(image: ImageSpec, driver: int | None) -> list[str]:
    notes = []
    if driver and driver > cuda.NEWEST_DRIVER:
        notes.append(f"Driver {driver} is newer than gpupool knows, and is installed as asked.")
    if image.cuda:
        version = image.cuda.version
        paired = cuda.PAIRED_DRIVERS.get(version)
        if paired is None:
            notes.append(f"CUDA {version} is newer than gpupool knows. Check which driver and cards it needs.")
        elif driver and driver < paired:
            notes.append(f"Driver {driver} runs CUDA {version} without its newest features. {paired} has them.")
    return notes


def expected_driver(pool: PoolSpec, machine: Machine) -> int | None:
    """The driver's version on a pool's nodes, known before any has booted. None if only the node can tell."""
    if not machine.gpus:
        return None
    if installed := driver_to_install(pool.image, machine.gpu, bool(pool.machine_image)):
        return int(installed[:3])
    return None if pool.machine_image else cuda.VENDOR_DRIVER
