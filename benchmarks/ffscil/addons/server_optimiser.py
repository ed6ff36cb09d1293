"""FedAvgM (Hsu et al., 2019) and FedAdam (Reddi et al., 2021): the merged update serves as a gradient."""

from torch import Tensor

from ffscil.addons.hooks import AddOn, Merge, require_trained
from ffscil.maths import fed_avg
from ffscil.method import Method
from ffscil.settings import ServerSettings
from ffscil.tensors import Tensors

NAMES = {"momentum": "FedAvgM", "adam": "FedAdam"}
ADAM_RATE = 0.03


def usual_rate(settings: ServerSettings) -> float:
    """Return the default learning rate. At 1, a momentum of 0.9 would overshoot in a task of few rounds."""
    return ADAM_RATE if settings.optimiser == "adam" else (1 - settings.momentum) ** 0.5


class ServerOptimiser(AddOn):
    """Moves the trained tensors by an optimiser's step, in place of the merged update.

    Only the method knows where a merged tensor belongs in its state. So all uploads are shifted alike, by as much as
    puts their weighted mean where the optimiser's step ends, and the method merges them as it always does.
    """

    setting = "server.optimiser"

    def __init__(self, method: Method, settings: ServerSettings) -> None:
        super().__init__(method)
        self.settings = settings
        self.rate = settings.rate or usual_rate(settings)

    def obstacle(self) -> str | None:
        return self.why_nothing_is_trained()

    def notes(self, is_real: bool) -> list[str]:
        settings = self.settings
        rates = f"rate {self.rate:.3g}, momentum {settings.momentum:g}"
        if settings.optimiser == "adam":
            rates += f", beta2 {settings.beta2:g}, tau {settings.tau:g}"
        return [f"{self.setting}={settings.optimiser} applies {NAMES[settings.optimiser]} ({rates})"]

    def at_server(self, messages: list[Tensors], merge: Merge) -> list[Tensors]:
        upload, filled = self.upload(merge.phase), [message for message in messages if message]
        if not (upload.trained and filled):
            return messages
        for message in filled:
            require_trained(message, upload, merge.download)
        starts = upload.parameters(merge.download)
        excess = {}
        for name, mean in fed_avg(filled, starts, upload.weight).items():
            update = mean - starts[name]
            excess[name] = update - self.step(update, merge.memory, f"{merge.phase.name}/{name}")
        return [
            {name: tensor - excess[name] if name in excess else tensor for name, tensor in message.items()}
            for message in messages
        ]

    def step(self, update: Tensor, memory: Tensors, key: str) -> Tensor:
        """Return how far the tensor moves. The moments are kept in `memory`, and start at zero."""
        settings, rate = self.settings, self.rate
        first_key, second_key = f"first/{key}", f"second/{key}"
        if settings.optimiser == "momentum":
            memory[first_key] = settings.momentum * memory.get(first_key, 0.0) + update
            return rate * memory[first_key]
        # As in the paper, with no correction of the moments' bias.
        memory[first_key] = settings.momentum * memory.get(first_key, 0.0) + (1 - settings.momentum) * update
        memory[second_key] = settings.beta2 * memory.get(second_key, 0.0) + (1 - settings.beta2) * update**2
        return rate * memory[first_key] / (memory[second_key].sqrt() + settings.tau)
