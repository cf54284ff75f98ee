from concurrent.futures import ThreadPoolExecutor

from tests.provision import TOOLS, conda, debian, lowest, wheels

TOOLS.mkdir(exist_ok=True)
with ThreadPoolExecutor() as threads:
    for task in [threads.submit(module.install) for module in (debian, conda, lowest, wheels)]:
        task.result()
