"""Three attackers, by what they know: the model, the method too, or the guard file.

The first two never see the real guard's verdicts. They send a try for each budget, and an image counts as
evaded from the smallest try that passes. That flatters the attacker, never the guard.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.adaptive.attempts import QUICK, Rounds
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.search import search
from depthguard.adaptive.whitebox import LEVEL
from depthguard.api.guard import Guard, fitted
from depthguard.attacks.budgets import round_within
from depthguard.attacks.diverse import diverse
from depthguard.attacks.pgd import pgd
from depthguard.attacks.problem import Problem
from depthguard.attacks.wrappers import directed
from depthguard.numerics.noise import Noise

# A copy errs in other places than the real guard, so its owner aims at this quantile of its clean scores.
_AIM = 0.25
_STATIC_STEPS = 10
_ROBUST_STEPS = 40
_NEARLY = 1.01  # sizes within this ratio count as the same


@dataclass(frozen=True)
class EvasionProblem:
    """A guard, 8-bit images that its model has right, and the effort spent on each."""

    defence: Defence
    x: Tensor
    y: Tensor
    norm: float
    rounds: Rounds
    steps: int
    seed: int

    def attack(self, x: Tensor, y: Tensor, eps: Tensor) -> Evasions:
        """The white-box attack, with a fixed budget for each row."""
        return search(
            self.defence, x, y, self.rounds, norm=self.norm, eps=eps, steps=self.steps, seed=self.seed
        )

    def minimise(self, defence: Defence, found: Evasions, eps: float, down_to: float | Tensor) -> Evasions:
        """The white-box attack, in search of each image's smallest evasion."""
        return search(
            defence,
            self.x,
            self.y,
            self.rounds,
            norm=self.norm,
            eps=eps,
            steps=self.steps,
            seed=self.seed,
            down_to=down_to,
            found=found,
        )

    def submit(self, found: Evasions, owners: Tensor, tries: Tensor) -> Tensor:
        """Show the real guard tries on the images ``owners``. Returns which of them evade."""
        return found.test(self.defence, self.x, self.y, owners, tries, self.norm)

    def static(self, owners: Tensor, eps: Tensor, *, robust: bool = False) -> Tensor:
        """PGD on the model alone, or with ``robust`` the attack that survives shifts and flips."""
        classifier = self.defence.classifier
        x = self.x[owners]
        problem = directed(Problem(classifier, x, self.y[owners], Noise.of(x, self.seed), discrete=True))

        method = diverse if robust else pgd
        steps = _ROBUST_STEPS if robust else _STATIC_STEPS
        batch_size = classifier.profile(x.shape[1:]).batch_size

        attacked = []
        for rows in torch.arange(len(x), device=x.device).split(batch_size):
            attacked.append(method(problem[rows], norm=self.norm, eps=eps[rows], steps=steps).detach())

        return round_within(x, torch.cat(attacked), self.norm, eps)


def own_guard(guard: Guard) -> Guard:
    """What the attacker who knows the method goes on to fit: the same guard, with another seed."""
    return Guard(
        guard.classifier,
        guard.detector,
        guard.fpr,
        guard.seed + 1,
        witness=fitted(guard).classifier.witness,
        per_class=guard.per_class,
        protect=guard.protect,
        cutoff=guard.cutoff,
    )


def bare_model(problem: EvasionProblem) -> Evasions:
    """The smallest changes that fool the model, found by the very attack that the guard will face."""
    widest = problem.x[0].numel() ** (1 / problem.norm)
    return problem.minimise(problem.defence.bare, Evasions.nothing(problem.x), widest, LEVEL)


def knows_model(problem: EvasionProblem, bare: Evasions, budgets: list[float], *, robust: bool) -> Evasions:
    """Sends the smallest change that fools the model, and static attacks at each budget."""
    found = Evasions.nothing(problem.x)
    every_image = torch.arange(len(problem.x), device=problem.x.device)
    problem.submit(found, every_image, bare.images)

    for is_robust in (False, True) if robust else (False,):
        owners, eps = _worth_trying(budgets, bare, found)
        if len(owners):
            problem.submit(found, owners, problem.static(owners, eps, robust=is_robust))

    return found


def knows_method(
    problem: EvasionProblem, bare: Evasions, budgets: list[float], own: Guard, model: Evasions
) -> Evasions:
    """Does all that, and at each budget sends what scores lowest under a guard of their own."""
    found = model.copy()
    owners, eps = _worth_trying(budgets, bare, found)

    if len(owners):
        rehearsal = replace(problem, defence=Defence.of(own, aim=_AIM), rounds=QUICK)
        tries = rehearsal.attack(problem.x[owners], problem.y[owners], eps)
        problem.submit(found, owners, tries.images)

    return found


def has_file(problem: EvasionProblem, bare: Evasions, budgets: list[float], others: Evasions) -> Evasions:
    """Starts from the others' results, and searches for the smallest evasion of the real guard."""
    # Beating the guard cannot take less than beating the model.
    floor = torch.where(bare.success, bare.size * _NEARLY, LEVEL)
    return problem.minimise(problem.defence, others.copy(), budgets[-1], floor)


def _worth_trying(budgets: list[float], bare: Evasions, found: Evasions) -> tuple[Tensor, Tensor]:
    """Each pair of an image and a budget that is enough to fool the model, and under the best so far."""
    worth = [bare.within(eps) & (found.size > eps * _NEARLY) for eps in budgets]
    owners, columns = torch.stack(worth, 1).nonzero().unbind(1)

    return owners, bare.size.new_tensor(budgets)[columns]
