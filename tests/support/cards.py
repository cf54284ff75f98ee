"""Cards as NVIDIA's management library would show them. CUDA itself is not stood in for."""

import os
from pathlib import Path

from tests.provision import REPOSITORY
from tests.support.commands import run

DRIVER_MISMATCH = 18
"""NVML's error after an upgrade of the driver with no reboot."""
IDLE, FULL, COMPUTING = (0, 0, 0), (0, 79, 1), (100, 1, 1)
"""A card: per cent busy, GiB in use, and how many CUDA programs run on it."""
SYMPTOMS = ["lost", "ecc", "old-ecc", "remap-failed", "remap-pending", "hot", "power-cap", "narrow"]
FOUR = [(20 * number, number, 0) for number in (1, 2, 3, 4)]


class Cards:
    """The library, in `folder`. A machine has these cards if that is on its LD_LIBRARY_PATH, under the same name."""

    def __init__(self, folder, cards=FOUR, seen_at=None):
        """`seen_at` is the folder's path on the machine, if that is another."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        library, source = self.folder / "libnvidia-ml.so.1", REPOSITORY / "tests/emulators/nvml.c"
        run("gcc", "-shared", "-fPIC", f'-DFOLDER="{seen_at or self.folder}"', "-o", library, source)
        (self.folder / "xids").touch()
        self.show(cards)

    def show(self, cards=(), error=0):
        draft = self.folder / "draft"
        draft.write_text(f"{error}\n" + "".join("{} {} {}\n".format(*card) for card in cards))
        os.replace(draft, self.folder / "state")

    def raise_xid(self, card, xid):
        """Have the driver tell of an Xid, to all who listen now."""
        with (self.folder / "xids").open("a") as events:
            events.write(f"{card} {xid}\n")

    def damage(self, card, symptom):
        """Give a card one of `SYMPTOMS`, until `mend`."""
        (self.folder / f"{card}.{symptom}").touch()

    def mend(self):
        for path in self.folder.glob("[0-9]*.*"):
            path.unlink()


def show_cards(folder, monkeypatch, cards=FOUR):
    """Give this process, and the local nodes that it starts, these cards."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Cards(folder, cards)
