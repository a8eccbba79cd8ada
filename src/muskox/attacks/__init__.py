"""Training attacks. Shapes and step counts are fixed and nothing syncs with the host."""

from muskox.attacks.base import Attack
from muskox.attacks.nfgsm import NoiseFGSM
from muskox.attacks.occlusion import Occlusion
from muskox.attacks.sign import SignAttack
from muskox.config import settings
from muskox.config.settings import chosen


def build(attack: settings.Attack) -> Attack:
    eps = chosen(attack.eps)
    if attack.name == "nfgsm":
        return NoiseFGSM(eps, chosen(attack.step))
    if attack.name == "occlusion":
        return Occlusion(attack.patch, chosen(attack.step), chosen(attack.steps))
    return SignAttack(
        eps=eps,
        step=eps if attack.name == "fgsm" else chosen(attack.step),
        steps=chosen(attack.steps) if attack.name in {"bim", "pgd"} else 1,
        random_start=attack.name in {"ffgsm", "pgd"},
    )
