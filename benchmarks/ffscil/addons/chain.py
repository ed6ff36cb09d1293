"""From a run's settings to its add-ons."""

from ffscil.addons.hooks import AddOn, AddOns
from ffscil.addons.privacy import Privacy
from ffscil.addons.proximal import Proximal
from ffscil.addons.quantising import Quantising
from ffscil.addons.server_optimiser import ServerOptimiser
from ffscil.errors import UserError
from ffscil.method import Method
from ffscil.protocol.partition import Partition
from ffscil.settings import FULL_BITS, PrivacySettings, RunSettings, ServerSettings


def add_ons_for(method: Method, settings: RunSettings, partition: Partition | None = None, name: str = "") -> AddOns:
    """Build the run's add-ons. Raise UserError if one cannot cover the method, which the message calls `name`."""
    chain: list[AddOn] = []
    if settings.upload.bits != FULL_BITS:
        chain.append(Quantising(method, settings.upload.bits))
    if settings.privacy.epsilon:
        chain.append(Privacy(method, settings, partition))
    if settings.client.proximal:
        chain.append(Proximal(method, settings.client.proximal))
    if settings.server.optimiser != "none":
        chain.append(ServerOptimiser(method, settings.server))
    for add_on in chain:
        if obstacle := add_on.obstacle():
            raise UserError(
                f"{add_on.setting} cannot cover {name or type(method).__name__}: {obstacle}. Leave out the setting, or "
                "choose other methods. docs/add-ons.md lists those that each add-on covers."
            )
    return AddOns(chain, _idle_settings(settings))


def _idle_settings(settings: RunSettings) -> list[str]:
    """Note the settings of add-ons that are off, or a run with only privacy.clip might be taken for a private one."""
    notes = []
    if not settings.privacy.epsilon and settings.privacy != PrivacySettings():
        notes.append("privacy.delta and privacy.clip do nothing without privacy.epsilon, so this run is not private")
    if settings.server.optimiser == "none" and settings.server != ServerSettings():
        notes.append("server.optimiser is not set, so the server's other settings do nothing")
    return notes
