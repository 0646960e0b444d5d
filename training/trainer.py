"""The training loop. Each epoch's randomness comes from the seed and its number, so a resumed run repeats exactly."""

import io
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import special

from edge_uq.arrays import Floats, Integers
from edge_uq.errors import TrainingError
from edge_uq.progress import ProgressCallback
from edge_uq.storage import atomic_file
from edge_uq.training import losses
from edge_uq.training.batches import ImageSet, epoch_batches
from edge_uq.training.depthwise import fast_depthwise
from edge_uq.training.distillation import Distillation, TeacherOutputs
from edge_uq.training.networks import Classifier
from edge_uq.training.noise_models import BetaMixture, LinearProbe
from edge_uq.training.rebalancing import class_offsets
from edge_uq.training.recipes import Recipe
from edge_uq.training.runs import Epoch
from edge_uq.views import DIMENSIONS, Views, make_views, plain_view

log = logging.getLogger(__name__)

_RESTART_EPOCHS = 10
_RISING_SHARE = 0.1
_WARM_UP_SHARE = 1 / 3
_REBALANCING_VIEWS = 8


def rate_factor(recipe: Recipe, epochs_done: float) -> float:
    """Return the learning rate as a share of the recipe's, after this many epochs."""
    if recipe.schedule == "exponential":
        return 0.95 ** math.floor(epochs_done)
    if recipe.schedule == "restarts":
        period = min(_RESTART_EPOCHS, recipe.epochs)
        return (1 + math.cos(math.pi * (epochs_done % period) / period)) / 2
    done = epochs_done / recipe.epochs
    if done < _RISING_SHARE:
        return 0.04 + 0.96 * done / _RISING_SHARE
    return (1 + math.cos(math.pi * (done - _RISING_SHARE) / (1 - _RISING_SHARE))) / 2


def warm_up_epochs(recipe: Recipe) -> float:
    """Return for how many epochs every label is trusted."""
    if not recipe.bootstraps:
        return math.inf
    if recipe.noise_model == "linear-probe" and recipe.pretrained:
        return 0  # Pretrained features already tell the classes apart, and have learnt no wrong label by heart.
    return max(1, round(_WARM_UP_SHARE * recipe.epochs))


class Trainer:
    def __init__(
        self,
        network: Classifier,
        recipe: Recipe,
        classes: int,
        train: ImageSet,
        stopping: ImageSet,
        teacher: TeacherOutputs | None = None,
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe, self.classes, self.train, self.stopping = recipe, classes, train, stopping
        if recipe.pretrained:
            network.freeze(recipe.frozen_stride)
        kind = torch.optim.AdamW if recipe.optimiser == "adamw" else torch.optim.Adam
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.distillation = None
        if teacher:
            with torch.no_grad():
                blank = torch.zeros(1, recipe.network_size, recipe.network_size, 3, device=self.device)
                _, features = network.eval().with_features(blank)
            self.distillation = Distillation(teacher, features.shape[1]).to(self.device)
            trained += self.distillation.parameters()
        self.optimiser = kind(trained, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
        self.history: list[Epoch] = []
        self.kept_epoch = 0
        self._kept: dict[str, torch.Tensor] = {}
        self.noise: BetaMixture | LinearProbe = BetaMixture(train.labels, classes, np.zeros(len(train)))

    def fit(self, checkpoint: Path, track: ProgressCallback) -> None:
        """Train to the end, from the checkpoint if there is one, and leave the chosen weights in the network."""
        if checkpoint.exists():
            self._restore(checkpoint)
            log.info("resuming after epoch %d", len(self.history))
        patience = self.recipe.patience or math.inf
        while len(self.history) < self.recipe.epochs and len(self.history) - self.kept_epoch < patience:
            with fast_depthwise(self.network):
                epoch = self._epoch(len(self.history), track)
            best = max(((e.stopping_score, -e.stopping_loss) for e in self.history), default=(-1, 0))
            self.history.append(epoch)
            if self.recipe.patience is None or (epoch.stopping_score, -epoch.stopping_loss) > best:
                self.kept_epoch = len(self.history)
                self._kept = {name: value.clone() for name, value in self.network.state_dict().items()}
            self._save(checkpoint)
            log.info(
                "epoch %d/%d: loss %.3f; stopping images: loss %.3f, %s %.3f",
                len(self.history), self.recipe.epochs, epoch.loss, epoch.stopping_loss,
                "balanced accuracy" if self.recipe.balanced else "accuracy", epoch.stopping_score,
            )  # fmt: skip
        self.network.load_state_dict(self._kept)

    def rebalance(self) -> tuple[float, ...]:
        """Shift the last layer's bias towards the rare classes, and return the shift."""
        bias = self.network.class_bias()
        if bias is None or bias.shape != (self.classes,):
            return ()
        rng = np.random.default_rng([self.recipe.seed])
        views = make_views(self.recipe.views, rng.random((_REBALANCING_VIEWS, DIMENSIONS)))
        logits = np.mean([self._logits(self.stopping, views[i : i + 1]) for i in range(len(views))], axis=0)
        offsets = class_offsets(logits, self.stopping.labels, np.bincount(self.train.labels, minlength=self.classes))
        with torch.no_grad():
            bias += torch.from_numpy(offsets).to(bias)
        return tuple(offsets.tolist())

    def assess(self, images: ImageSet) -> tuple[Floats, Integers]:
        """Return each image's loss (N,) and predicted class (N,), from its plain view without dropout."""
        logits = self._logits(images, plain_view(self.recipe.views))
        return -special.log_softmax(logits, axis=1)[np.arange(len(images)), images.labels], logits.argmax(axis=1)

    def judge_labels(self, known_losses: Floats | None = None) -> None:
        """Fit the recipe's noise model to the network as it is now. `known_losses` spare it a pass of `assess`."""
        if self.recipe.noise_model == "beta-mixture":
            image_losses = self.assess(self.train)[0] if known_losses is None else known_losses
            self.noise = BetaMixture.fit(image_losses, self.train.labels, self.classes)
        elif not isinstance(self.noise, LinearProbe):
            with torch.no_grad(), self._autocast():
                batches = self._batches(self.train, plain_view(self.recipe.views))
                features = torch.cat([self.network.eval().with_features(views)[1].float() for views in batches])
            self.noise = LinearProbe.fit(features, self.train.labels, self.classes)

    def _batches(self, images: ImageSet, view: Views) -> Iterator[torch.Tensor]:
        for chunk in np.array_split(np.arange(len(images)), math.ceil(len(images) / 16)):
            yield images.draw(chunk, view).to(self.device)

    def _logits(self, images: ImageSet, view: Views) -> Floats:
        return torch.cat([self._predict(views) for views in self._batches(images, view)]).cpu().numpy()

    def _predict(self, views: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), self._autocast():
            return self.network.eval()(views).float()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.bfloat16)

    def _epoch(self, number: int, track: ProgressCallback) -> Epoch:
        recipe = self.recipe
        rng = np.random.default_rng([recipe.seed, 1, number])
        torch.manual_seed(int(rng.integers(2**63)))
        if number >= warm_up_epochs(recipe):
            self.judge_labels()
        batches = epoch_batches(
            self.train.labels, recipe.batch_size, recipe.class_power if recipe.balanced else None, rng
        )
        total = 0.0
        for step, chosen in enumerate(track(batches, f"Epoch {number + 1}/{recipe.epochs}")):
            for group in self.optimiser.param_groups:
                group["lr"] = recipe.learning_rate * rate_factor(recipe, number + step / len(batches))
            total += self._step(chosen, rng)
        stopping_losses, predicted = self.assess(self.stopping)
        if not np.isfinite(total + stopping_losses.sum()):
            raise TrainingError(f"the loss is not finite in epoch {number + 1}; try another --seed or --recipe")
        labels = self.stopping.labels
        weights = 1 / np.bincount(labels)[labels] if recipe.balanced else None
        return Epoch(
            loss=total / len(batches),
            stopping_loss=float(np.average(stopping_losses, weights=weights)),
            stopping_score=float(np.average(predicted == labels, weights=weights)),
            doubted=int((self.noise.doubts > 0.5).sum()),
        )

    def _step(self, chosen: Integers, rng: np.random.Generator) -> float:
        recipe = self.recipe
        views, spoilt = (
            torch.as_tensor(part, device=self.device) for part in self.train.augmented(chosen, recipe, rng)
        )
        targets = losses.hedged(self.noise.targets(chosen, views, self._predict), spoilt)
        partners = torch.as_tensor(rng.permutation(len(chosen)), device=self.device)
        share = float(rng.beta(recipe.mixup_alpha, recipe.mixup_alpha)) if recipe.loss in ("mixup", "bsm") else 1.0
        mixed, network = losses.mix(views, partners, share), self.network.train()
        with self._autocast():
            logits, features = network.with_features(mixed) if self.distillation else (network(mixed), torch.empty(0))
        loss = losses.bsm_loss(logits.float(), targets, partners, share)
        if self.distillation:
            loss = self.distillation(loss, logits.float(), features.float(), chosen, spoilt, partners, share)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()

    def _save(self, checkpoint: Path) -> None:
        state = {
            "network": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "distillation": self.distillation.state_dict() if self.distillation else {},
            "soft_targets": self.noise.chances if isinstance(self.noise, LinearProbe) else None,
            "kept": self._kept,
            "kept_epoch": self.kept_epoch,
            "history": [epoch.model_dump() for epoch in self.history],
        }
        # Writing to a file itself, PyTorch would turn a full disk's OSError into a RuntimeError without the cause.
        torch.save(state, serialised := io.BytesIO())
        with atomic_file(checkpoint) as draft:
            draft.write_bytes(serialised.getbuffer())

    def _restore(self, checkpoint: Path) -> None:
        try:
            state = torch.load(checkpoint, map_location=self.device, weights_only=True)
        except Exception as error:  # torch raises many types for a damaged archive.
            raise TrainingError(f"{checkpoint}: damaged; delete it to start this run again") from error
        self.network.load_state_dict(state["network"])
        if self.distillation:
            self.distillation.load_state_dict(state["distillation"])
        self.optimiser.load_state_dict(state["optimiser"])
        self._kept, self.kept_epoch = state["kept"], state["kept_epoch"]
        if state.get("soft_targets") is not None:
            self.noise = LinearProbe(self.train.labels, state["soft_targets"])
        self.history = [Epoch(**fields) for fields in state["history"]]
